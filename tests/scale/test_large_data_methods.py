"""The property that defines each of the coordinate-wise, stochastic, proximal and mirror methods."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import clusters, full_mixture, gaussian_mixture, gaussian_mixture_terms, noise, positive, real, simplex
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import Lasso

import emppl
from emppl.algorithms import Descent

X = clusters([-1.0, 2.0], [1.0, 0.7])
START = {"w": np.array([0.3, 0.7]), "mu": np.array([-2.0, 0.5]), "sd": np.array([2.0, 1.5])}
NAMES = ["coordinate", "stochastic", "variance_reduced", "proximal", "mirror"]
mixture = emppl.em(gaussian_mixture, init=START)


def moments(params, x):
    """Mean responsibilities times 1, x and x², (3, K)."""
    return x ** np.arange(3)[:, None] @ softmax(gaussian_mixture_terms(params, x), axis=1) / len(x)


def m_step(s):
    return {"w": s[0], "mu": s[1] / s[0], "sd": np.sqrt(s[2] / s[0] - (s[1] / s[0]) ** 2)}


def assert_params(fit, expected, tolerance=1e-9):
    for name, value in expected.items():
        np.testing.assert_allclose(fit.params[name], value, atol=tolerance, rtol=0)


def iterated(method, count, x=X):
    return mixture.options(method=method, tol=0, max_iter=count).fit(x)


@pytest.mark.parametrize("name", NAMES)
def test_each_method_converges_to_the_optimum_from_its_own_search(name):
    best, fit = mixture.fit(X), emppl.em(gaussian_mixture, method=name).fit(X)
    assert fit.converged and fit.certificate.kind == "optimum"
    assert fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-7)


def test_coordinate_updates_one_block_after_each_e_step():
    params = dict(START)
    for _ in range(2):
        params["w"] = moments(params, X)[0]
        params["mu"] = m_step(moments(params, X))["mu"]
        s, mu = moments(params, X), params["mu"]
        params["sd"] = np.sqrt((s[2] - 2 * mu * s[1]) / s[0] + mu**2)
    assert_params(iterated("coordinate", 2), params)


def test_random_order_follows_the_seed():
    fits = [mixture.options(method=emppl.Coordinate("random"), tol=0, max_iter=3, seed=s).fit(X) for s in (0, 0, 1)]
    assert fits[0].objective == fits[1].objective != fits[2].objective


@pytest.mark.parametrize("step", [0.4, 1.0, 1.3])
def test_mirror_steps_in_the_mean_parameters(step):
    mean = moments(START, X)
    for _ in range(3):
        mean = (1 - step) * mean + step * moments(m_step(mean), X)
    assert_params(iterated(emppl.Mirror(step), 4), m_step(mean))


def test_mirror_never_rises_however_long_its_step():
    fit = mixture.options(method=emppl.Mirror(50.0)).fit(X)
    assert fit.converged and fit.objective == pytest.approx(mixture.fit(X).objective, abs=1e-7)


def test_stochastic_is_online_em_with_averaging():
    rng, s, params, trail = np.random.default_rng([3, 0]), moments(START, X), START, []
    for t in range(4):
        rate = 0.5 * (1 + t / 100) ** -0.6
        s = (1 - rate) * s + rate * moments(params, X[rng.integers(len(X), size=50)])
        params, trail = m_step(s), [*trail, s]
    fit = iterated(emppl.Stochastic(50, seed=3), 1)
    assert_params(fit, m_step(np.mean(trail[2:], axis=0)))
    assert fit.n_passes == 3


def test_variance_reduced_corrects_each_minibatch_by_the_snapshot():
    rng, full, params = np.random.default_rng([3, 0]), moments(START, X), START
    s = full
    for _ in range(2):
        rows = X[rng.integers(len(X), size=50)]
        s = 0.5 * s + 0.5 * (moments(params, rows) - moments(START, rows) + full)
        params = m_step(s)
    assert_params(iterated(emppl.VarianceReduced(50, seed=3), 1), params)


def test_only_variance_reduction_reaches_the_exact_optimum_on_minibatches():
    best = mixture.fit(X).objective
    assert iterated(emppl.VarianceReduced(10, rate=0.2, finish=False), 60).objective - best < 1e-9
    assert iterated(emppl.Stochastic(10, rate=0.2, finish=False), 60).objective - best > 1e-5


def test_minibatches_need_five_times_fewer_passes_on_sorted_rows():
    x = clusters([-1.0, 1.5], [1.0, 0.8], counts=[60_000, 140_000])
    surrogate, target = mixture.surrogate(x), mixture.fit(x).objective + 1e-4 * len(x)

    def passes(method):
        descent = Descent(surrogate, surrogate.space.exactly(START), method)
        while descent.objective > target:
            descent.advance(1)
        return descent.n_passes

    assert 5 * max(passes(emppl.Stochastic(500)), passes(emppl.VarianceReduced(500))) <= passes("em")


@pytest.mark.parametrize("name", ["mirror", "variance_reduced"])
def test_statistics_of_distant_clusters_are_averaged_without_cancellation(name):
    x = np.column_stack([clusters([0.0, 1e7]), noise("second", 200)])
    model = emppl.em(full_mixture, init={"mu": [[3.0, 1.0], [1e7 - 2, -1.0]], "w": [0.4, 0.6], "cov": 4 * np.eye(2)})
    method = emppl.Mirror(0.5) if name == "mirror" else emppl.VarianceReduced(50, rate=0.2, finish=False)
    fit = model.options(method=method, tol=0, max_iter=80).fit(x)
    assert_params(fit, {"cov": [np.cov(half.T, bias=True) for half in np.split(x, 2)]}, 1e-5)


def robust(x):
    w, mu = simplex("w", 2), real("mu", 2)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.StudentT(4.0, mu[numpyro.sample("z", dist.Categorical(w))]), obs=x)


@pytest.mark.parametrize("name", ["stochastic", "variance_reduced", "mirror"])
def test_methods_on_statistics_name_the_site_that_has_none(name):
    with pytest.raises(emppl.ModelError, match=r"Site 'x'.*exponential family"):
        emppl.em(robust, method=name).fit(X)


def test_coordinate_handles_numerical_blocks():
    model = emppl.em(robust, init={"w": [0.5, 0.5], "mu": [-1.0, 1.0]})
    assert_params(model.options(method="coordinate").fit(X), model.fit(X).params, 1e-4)


DESIGN = noise("design", 200, 5) * [1, 1, 10, 1, 0.1]
SLOPES = np.array([[2.0, 0, 0.2, 0, 0], [-2.0, 0, 0, 1.5, 0]])
Y = (DESIGN * SLOPES[np.arange(200) % 2]).sum(1) + 0.5 * noise("errors", 200)
SPARSE_START = {"w": [0.5, 0.5], "slope": SLOPES + 0.1, "sd": 1.0}


def regressions(x, y, prior=None):
    w, sd = simplex("w", 2), positive("sd")
    slope = real("slope", 2, 5) if prior is None else numpyro.sample("slope", prior.expand((2, 5)).to_event(2))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", dist.Normal((slope[z] * x).sum(-1), sd), obs=y)


@pytest.mark.parametrize("spelling", ["penalty", "prior", "auto"])
def test_proximal_gives_each_component_the_exact_zeros_of_its_lasso(spelling):
    method = {"penalty": emppl.Proximal({"slope": emppl.L1(50.0)}), "prior": "proximal"}.get(spelling, "auto")
    prior = dist.Laplace(0.0, 1 / 50) if spelling != "penalty" else None
    fit = emppl.em(regressions, method=method, init=SPARSE_START).fit(DESIGN, Y, prior)
    assert fit.converged and fit.certificate.kind == "optimum"
    slope, sd = fit.params["slope"], fit.params["sd"]
    shares = softmax(np.log(fit.params["w"]) + stats.norm.logpdf(Y[:, None], DESIGN @ slope.T, sd), axis=1)
    for own, share in zip(slope, shares.T, strict=True):
        lasso = Lasso(50 * sd**2 / share.sum(), fit_intercept=False, tol=1e-12).fit(DESIGN, Y, sample_weight=share)
        np.testing.assert_allclose(own, lasso.coef_, atol=1e-5)
        np.testing.assert_array_equal(own == 0, lasso.coef_ == 0)
    assert (slope == 0).sum() >= 4
    constant = 10 * np.log(2 / 50) if prior else 0
    assert fit.objective == pytest.approx(50 * np.abs(slope).sum() + constant - fit.log_likelihood)


class ColumnNorms:
    """The group lasso: a covariate is dropped from both components or from neither."""

    def value(self, x):
        return 40 * np.linalg.norm(x.reshape(2, 5), axis=0).sum()

    def prox(self, x, step):
        norms = np.linalg.norm(x.reshape(2, 5), axis=0)
        return (x.reshape(2, 5) * (1 - 40 * step / np.maximum(norms, 40 * step))).ravel()


def test_proximal_takes_any_prox():
    fit = emppl.em(regressions, method=emppl.Proximal({"slope": ColumnNorms()}), init=SPARSE_START).fit(DESIGN, Y)
    assert fit.converged
    np.testing.assert_array_equal(fit.params["slope"] == 0, np.tile([False, True, False, False, True], (2, 1)))


def test_proximal_refuses_what_it_cannot_do():
    def fused(x):
        mu = real("mu", 2)
        numpyro.factor("tie", -jnp.abs(mu[0] - mu[1]))
        numpyro.sample("x", dist.Normal(mu, 1.0).to_event(1), obs=x.reshape(-1, 2))

    with pytest.raises(emppl.ModelError, match="Site 'tie' is not smooth in 'mu'"):
        emppl.em(fused, method="proximal", init="model").fit(X)
    for name, message in (("sd", "constrained"), ("slope", "no free parameter")):
        with pytest.raises(emppl.ModelError, match=message):
            mixture.options(method=emppl.Proximal({name: emppl.L1(1.0)})).fit(X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: emppl.Coordinate("greedy"),
        lambda: emppl.Stochastic(0),
        lambda: emppl.Stochastic(decay=0.5),
        lambda: emppl.VarianceReduced(rate=2),
        lambda: emppl.Mirror(-1),
        lambda: emppl.L1(-1),
        lambda: emppl.Proximal({"slope": 1.0}),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must"):
        make()
