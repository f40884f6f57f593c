"""Standard errors and intervals, against formulas and an independent Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import N, gaussian_mixture, noise, positive, real
from numpy.testing import assert_allclose, assert_array_equal
from results_data import COUNTS, X, frequencies, normal
from scipy.special import expit, logit

import emppl

Z = 1.959964
SKEWED = np.exp(noise("skewed", N) / 2)


@pytest.fixture(scope="module")
def skewed():
    return emppl.em(normal).fit(SKEWED)


def test_errors_of_parameters_and_deterministic_sites_follow_the_formulas(skewed):
    mean, sd = SKEWED.mean(), SKEWED.std()
    expected = {
        "mu": sd / np.sqrt(N),
        "sd": sd / np.sqrt(2 * N),
        "variance": sd**2 * np.sqrt(2 / N),
        "cv": np.sqrt((1 + (mean / sd) ** 2 / 2) / N),
    }
    assert skewed.stderr == pytest.approx(expected, rel=1e-6)


def test_intervals_are_symmetric_in_unconstrained_coordinates(skewed):
    table, sd = skewed.summary(), SKEWED.std()
    ends = np.array([-Z, Z])
    assert_allclose(table.loc["mu", ["lower", "upper"]].astype(float), SKEWED.mean() + ends * sd / np.sqrt(N), 1e-6)
    assert_allclose(table.loc["sd", ["lower", "upper"]].astype(float), sd * np.exp(ends / np.sqrt(2 * N)), 1e-6)
    assert_allclose(table.loc["variance", "lower"], table.loc["sd", "lower"] ** 2)
    assert skewed.summary("mu", level=0.5)["lower"].item() > table.loc["mu", "lower"]


def test_mixture_errors_match_the_hessian_of_the_marginal_likelihood(mixture):
    def loss(theta):
        weights = jnp.array([theta[0], 1 - theta[0]])
        terms = jnp.log(weights) + jax.scipy.stats.norm.logpdf(X[:, None], *theta[1:].reshape(2, 2))
        return -jax.nn.logsumexp(terms, 1).sum()

    params, errors = mixture.params, mixture.stderr
    with jax.enable_x64(True):
        hessian = np.asarray(jax.jit(jax.hessian(loss))(np.r_[params["w"][0], params["mu"], params["sd"]]))
    assert_allclose(np.r_[errors["w"][1], errors["mu"], errors["sd"]], np.sqrt(np.linalg.inv(hessian).diagonal()), 1e-4)


def test_errors_follow_a_change_of_units(mixture):
    moved = emppl.em(gaussian_mixture, init={"mu": [1e3, 1e3 + 3e-4]}).fit(1e3 + 1e-4 * X)
    for name, factor in (("w", 1), ("mu", 1e-4), ("sd", 1e-4)):
        assert_allclose(moved.stderr[name], factor * mixture.stderr[name], 1e-3)


def test_an_empty_category_is_on_the_boundary_and_the_others_stay_right():
    fit, p = emppl.em(frequencies).fit(COUNTS), COUNTS / 100
    assert list(fit.summary()["status"]) == ["ok", "ok", "boundary", "ok"]
    assert_allclose(fit.stderr["p"], np.where(p > 0, np.sqrt(p * (1 - p) / 100), np.nan), 1e-5)
    # With frequency weights and a right model, the sandwich is the same.
    assert_allclose(fit.standard_errors("sandwich")["p"], fit.stderr["p"], 1e-4)
    assert_allclose(fit.standard_errors("bootstrap", replicates=150)["p"], fit.stderr["p"], 0.2)


def test_a_fixed_cell_has_no_error_and_a_rare_one_keeps_a_positive_interval():
    table = emppl.em(frequencies, fixed={"p": [np.nan, 0.0, 0.0, np.nan]}).fit(np.array([1, 0, 0, 19])).summary()
    assert list(table["status"]) == ["ok", "fixed", "fixed", "ok"]
    assert_array_equal(table.loc["p[1]", ["stderr", "lower", "upper"]], 0)
    assert_allclose(table.loc["p[0]", "lower"], expit(logit(0.05) - Z / np.sqrt(20 * 0.05 * 0.95)), 1e-4)


def test_a_probability_pinned_at_one_has_no_false_zero(chain):
    table = chain.summary()
    assert list(table.index[table["status"] != "ok"]) == ["initial[0]", "initial[1]"]
    assert np.isnan(chain.stderr["initial"]).all()


def test_only_what_the_data_identify_has_an_error():
    def redundant(x, codes):
        total = numpyro.deterministic("total", real("a") + real("b"))
        logits = real("logits", 2)
        numpyro.deterministic("log_odds", logits[1] - logits[0])
        numpyro.sample("x", dist.Normal(total, positive("sd")), obs=x)
        numpyro.sample("codes", dist.Categorical(logits=logits), obs=codes)

    table = emppl.em(redundant).fit(X, np.arange(N) % 4 // 3).summary()
    assert set(table.index[table["status"] == "not identified"]) == {"a", "b", "logits[0]", "logits[1]"}
    assert table["stderr"].isna().sum() == 4
    expected = [X.std() / np.sqrt(N), X.std() / np.sqrt(2 * N), 1 / np.sqrt(N * 0.25 * 0.75)]
    assert_allclose(table.loc[["total", "sd", "log_odds"], "stderr"], expected, 1e-4)


def test_a_collapsed_fit_has_no_errors():
    with pytest.warns(emppl.ConvergenceWarning):
        fit = emppl.em(normal).fit(np.full(N, 2.0))
    assert set(fit.summary(["mu", "sd"])["status"]) == {"degenerate"}
    assert np.isnan(fit.stderr["mu"])


def test_sandwich_and_bootstrap_see_the_skewness_that_the_model_denies(skewed):
    centred = SKEWED - SKEWED.mean()
    expected = np.sqrt(np.var(centred**2) / N)
    assert expected > 1.3 * skewed.stderr["variance"]
    assert_allclose(skewed.standard_errors("sandwich")["variance"], expected, 1e-4)
    table = skewed.summary(errors="bootstrap", replicates=300)
    assert_allclose(table.loc["variance", "stderr"], expected, 0.12)
    assert table.loc["variance", "lower"] < centred.var() < table.loc["variance", "upper"]


def test_the_bootstrap_of_a_mixture_is_seeded_and_near_the_information(mixture):
    first, again, other = (mixture.standard_errors("bootstrap", replicates=50, seed=seed)["mu"] for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).all()
    assert_allclose(first, mixture.stderr["mu"], 0.4)


@pytest.mark.parametrize("errors", ["sandwich", "bootstrap"])
def test_one_sequence_cannot_be_resampled(chain, errors):
    with pytest.raises(emppl.ModelError, match=r"'y' form a single one.*observed information"):
        chain.summary(errors=errors)


@pytest.mark.parametrize(
    "options", [{"level": 95}, {"errors": "robust"}, {"var_names": ["z"]}, {"errors": "bootstrap", "replicates": 1}]
)
def test_bad_options_are_named(mixture, options):
    with pytest.raises(ValueError, match=r"level|errors must|'z' is neither|replicates"):
        mixture.summary(**options)
