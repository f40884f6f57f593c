"""Labels are exchanged on every linked site, and only where the model is symmetric."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import clusters, full_mixture, gaussian_mixture, noise, probability, real
from numpy.testing import assert_allclose
from results_data import X

import emppl
from emppl.results.labels import Relabeller

THREE = clusters([0, 4, 9], counts=[50, 70, 80])


def assert_undone(fit, switched):
    """Aligning the parameters `switched` gives the estimate back."""
    space = fit.surrogate.space
    x = space.overridden(fit.x, switched)
    (aligned,) = Relabeller.of(fit.surrogate, fit.information).aligned(x[None])
    for name, value in space.params(aligned).items():
        assert_allclose(value, fit.params[name], atol=1e-9, err_msg=name)


@pytest.mark.parametrize("order", [[1, 2, 0], [2, 1, 0]])
def test_any_permutation_of_components_is_undone(order):
    fit = emppl.em(gaussian_mixture, init={"mu": [0.0, 4, 9]}).fit(THREE, 3)
    assert_undone(fit, {name: value[order] for name, value in fit.params.items()})


def test_a_transition_matrix_is_exchanged_on_both_axes(chain):
    assert_undone(chain, {name: np.flip(value) for name, value in chain.params.items()})


def test_an_axis_of_coordinates_is_not_mistaken_for_one_of_components():
    fit = emppl.em(full_mixture, starts=1).fit(np.column_stack([X, X + 3 * noise("second", len(X))]))
    assert_undone(fit, {name: value[::-1] for name, value in fit.params.items()})


def coin_mixture(x, prior_means):
    p, slope = probability("p"), real("slope")
    mu = numpyro.sample("mu", dist.Normal(prior_means, 10).to_event(1))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Bernoulli(p))
        numpyro.sample("x", dist.Normal(mu[z], jnp.exp(slope)), obs=x)


def test_the_weight_of_a_bernoulli_latent_is_complemented():
    fit = emppl.em(coin_mixture, starts=1).fit(X[30:], np.zeros(2))
    assert_undone(fit, {"p": 1 - fit.params["p"], "mu": fit.params["mu"][::-1]})


def test_components_with_different_priors_keep_their_labels():
    fit = emppl.em(coin_mixture, starts=1).fit(X[30:], np.array([0.0, 1.0]))
    assert Relabeller.of(fit.surrogate, fit.information).exchanges == []


def test_an_anchored_component_is_left_out():
    fit = emppl.em(gaussian_mixture, init={"mu": [0.0, 4, 9]}, fixed={"mu": [0, np.nan, np.nan]}).fit(THREE, 3)
    assert len(Relabeller.of(fit.surrogate, fit.information).exchanges) == 1
    assert_undone(fit, {name: value[[0, 2, 1]] for name, value in fit.params.items()})
