"""Data at the edge of floating point, and fits that are easy to stop too early."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_descends, em_steps, evaluate
from models import (
    N,
    clusters,
    codes,
    full_mixture,
    gaussian_mixture,
    latent_classes,
    noise,
    positive,
    probability,
    real,
    simplex,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

import emppl


@pytest.mark.parametrize(
    "x",
    [clusters([50_000, 50_020], 0.5).astype(np.float32), clusters([0, 1e7])],
    ids=["float32 far from the origin", "1e7 sds apart"],
)
def test_distant_clusters_get_the_variances_of_the_centred_data(x):
    fit = emppl.em(gaussian_mixture).fit(x)
    groups, order = x.astype(float).reshape(2, -1), np.argsort(fit.params["mu"])
    assert fit.converged
    assert_allclose(fit.params["mu"][order], groups.mean(1), rtol=0, atol=1e-7)
    assert_allclose(fit.params["sd"][order], groups.std(1), rtol=1e-7)


def test_log_density_of_a_distant_ill_scaled_normal():
    sd = np.array([1e-3, 1e3])
    x = 1e8 + sd * noise("x", 300, 2)
    fit = evaluate(full_mixture, x, 1, at={"w": np.ones(1), "mu": np.full((1, 2), 1e8), "cov": np.diag(sd**2)[None]})
    assert_allclose(fit.score_samples(), stats.norm.logpdf(x, 1e8, sd).sum(1), rtol=1e-9)


def test_nearly_collinear_columns_are_no_collapse():
    first = noise("first", 300)
    x = np.column_stack([first, first + 1e-4 * noise("second", 300)])
    fit, cov = emppl.em(full_mixture).fit(x, 1), np.cov(x.T, ddof=0)
    assert fit.converged
    assert fit.certificate.kind != "degenerate"
    assert_allclose(np.linalg.eigvalsh(fit.params["cov"][0]), np.linalg.eigvalsh(cov), rtol=1e-5)
    assert_allclose(fit.log_likelihood, -150 * (np.linalg.slogdet(2 * np.pi * cov)[1] + 2), rtol=1e-6)


def test_thousands_of_items_do_not_underflow():
    def model(x):
        w, p = simplex("w", 2), probability("p", 2, x.shape[1])
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(w))
            numpyro.sample("x", dist.Bernoulli(p[z]).to_event(1), obs=x)

    x = codes("items", 2, 60, 3000)
    fit = em_steps(model, x, n=2)
    terms = np.log(fit.params["w"]) + stats.bernoulli.logpmf(x[:, None], fit.params["p"]).sum(-1)
    assert_allclose(fit.log_likelihood, logsumexp(terms, axis=1).sum(), rtol=1e-9)
    assert_allclose(fit.marginals()["z"].sum(1), 1)


def test_slow_em_is_not_mistaken_for_convergence():
    x = clusters([0, 1.5], counts=[480, 120], name="slow")
    start = {"w": np.array([0.5, 0.5]), "mu": np.array([-0.5, 2.0]), "sd": np.ones(2)}
    default = emppl.em(gaussian_mixture).fit(x)
    plain = emppl.em(gaussian_mixture, method="em", init=start, max_iter=50_000).fit(x)
    for fit in (default, plain):
        polished = em_steps(gaussian_mixture, x, n=5000, init=fit)
        assert fit.converged
        assert_allclose(fit.log_likelihood, polished.log_likelihood, rtol=0, atol=1e-4)
        assert_allclose(fit.params["mu"], polished.params["mu"], atol=1e-2)
    assert default.log_likelihood > plain.log_likelihood - 1e-4


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e6)])
def test_units_and_origin_change_the_fit_only_by_that_change(scale, shift):
    x, estimator = clusters([0, 3], [1, 0.6]), emppl.em(gaussian_mixture)
    plain, moved = estimator.fit(x), estimator.fit(scale * x + shift)
    assert_allclose(np.sort((moved.params["mu"] - shift) / scale), np.sort(plain.params["mu"]), atol=1e-3)
    assert_allclose(moved.log_likelihood + N * np.log(scale), plain.log_likelihood, atol=1e-5)


@pytest.mark.parametrize("method", ["em", "auto"])
def test_history_holds_the_objective_with_its_prior(method):
    answers = codes("symbols", 10, 30, 1)
    fit = emppl.em(latent_classes, method=method).fit(answers, 10, 3.0)
    probs = fit.params["probs"][:, 0]
    log_likelihood = np.log(fit.params["w"] @ probs[:, answers[:, 0]]).sum()
    log_prior = sum(stats.dirichlet.logpdf(row, np.full(10, 3.0)) for row in probs)
    assert_descends(fit)
    assert_allclose([fit.log_likelihood, fit.objective], [log_likelihood, -log_likelihood - log_prior], rtol=1e-10)


def test_zero_weight_and_zero_rate_give_finite_results():
    def model(x):
        w, rate = simplex("w", 3), positive("rate", 3)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Poisson(rate[numpyro.sample("z", dist.Categorical(w))]), obs=x)

    x, start = np.array([0, 0, 0, 1, 4, 2]), {"w": np.array([0.7, 0.3, 0.0]), "rate": np.array([2.0, 0.0, 5.0])}
    fit, stepped = evaluate(model, x, at=start), em_steps(model, x, init=start)
    joint = start["w"] * stats.poisson.pmf(x[:, None], start["rate"])
    assert_allclose(fit.log_likelihood, np.log(joint.sum(1)).sum(), rtol=1e-10)
    assert np.isfinite(fit.certificate.grad_norm)
    assert_allclose(stepped.params["w"], (joint / joint.sum(1, keepdims=True)).mean(0), atol=1e-10)
    assert np.isfinite(stepped.params["rate"]).all()


def test_component_takes_nothing_outside_its_support():
    def model(x):
        components = [dist.Normal(real("mu"), 1.0), dist.Exponential(positive("rate"))]
        mixture = dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), components, support=dist.constraints.real)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", mixture, obs=x)

    x = np.array([-2.0, 0.5, 3.0])
    fit = evaluate(model, x, at={"mu": 0.0, "rate": 1.0})
    joint = np.column_stack([stats.norm.pdf(x), stats.expon.pdf(x)]) / 2
    r = joint / joint.sum(1, keepdims=True)
    assert_allclose(fit.log_likelihood, np.log(joint.sum(1)).sum(), rtol=1e-10)
    assert_array_equal(fit.marginals()["x_component"][0, 1], 0)
    assert_allclose(em_steps(model, x, init=fit).params["rate"], r[:, 1].sum() / (r[:, 1] @ x), rtol=1e-7)


def test_laplace_likelihood_gives_the_median_and_its_standard_error():
    def model(x):
        loc, scale = numpyro.param("loc", 0.0), positive("scale")
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.Laplace(loc, scale), obs=x)

    x = np.random.default_rng(0).laplace(300, 20, 2001)
    fit, scale = emppl.em(model).fit(x), np.abs(x - np.median(x)).mean()
    assert_allclose([fit.params["loc"], fit.params["scale"]], [np.median(x), scale], rtol=1e-6)
    assert_allclose([fit.stderr["loc"], fit.stderr["scale"]], scale / np.sqrt(len(x)), rtol=0.06)


def test_kink_that_jams_the_descent_is_reported():
    def model(x):
        loc, scale = numpyro.param("loc", jnp.zeros(2)), positive("scale", 2)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.factor("x", -jnp.abs(x - loc[z]) / scale[z] - jnp.log(2 * scale[z]))

    with pytest.warns(emppl.ConvergenceWarning, match="kink"):
        fit = emppl.em(model, init={"loc": [-1.0, 2.0], "scale": [1.0, 1.0]}).fit(clusters([-3, 3], counts=101))
    assert not fit.converged
    assert fit.n_iter < 1000
