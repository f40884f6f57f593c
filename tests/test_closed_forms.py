"""One EM step against textbook updates written in NumPy.

Each model holds many observed sites that share one latent, so that a single compilation covers many spellings.
"""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_descends, em_steps, evaluate, update_of
from models import codes, definite, noise, positive, probability, real, simplex
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from oracle import mixture_posterior
from scipy import optimize, stats
from scipy.special import expit, logit, softmax

N, K, D, TRIALS = 80, 2, 2, 5
LABEL, BIT, COUNT = codes("label", 3, N), codes("bit", 2, N), codes("count", TRIALS + 1, N)
TALLY = np.eye(3, dtype=int)[codes("tally", 3, TRIALS, N)].sum(0)
X, V = noise("x", N), noise("v", N, D) @ [[1.0, 0.5], [0.0, 1.0]]
TIME, SHARE = np.exp(noise("time", N) / 2), expit(noise("share", N))
SHARES, ANGLE = softmax(noise("shares", N, 3), axis=1), np.clip(noise("angle", N), -3, 3)
DESIGN = np.column_stack([np.ones(N), V])
PRIOR_MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])


def observe(sites):
    """Draw the latent, and observe each pair of a distribution and its data that ``sites(z)`` lists."""
    w = simplex("w", K)
    with numpyro.plate("rows", N):
        z = numpyro.sample("z", dist.Categorical(w))
        for i, (fn, data) in enumerate(sites(z)):
            numpyro.sample(f"y{i}", fn, obs=data)


def prior(name, fn):
    return numpyro.sample(name, fn.expand((K,)).to_event(1))


def counts():
    observe(
        lambda z: [
            (dist.Categorical(simplex("categorical", K, 3)[z]), LABEL),
            (dist.Categorical(logits=real("categorical_logits", K, 3)[z]), LABEL),
            (dist.Categorical(simplex("table", K, 2, 3)[z, BIT]), LABEL),
            (dist.Multinomial(TRIALS, simplex("multinomial", K, 3)[z]), TALLY),
            (dist.Bernoulli(probability("bernoulli", K)[z]), BIT),
            (dist.Bernoulli(logits=real("bernoulli_logits", K)[z]), BIT),
            (dist.Binomial(TRIALS + BIT, probability("binomial", K)[z]), COUNT),
            (dist.Poisson(positive("poisson", K)[z]), COUNT),
            (dist.Poisson(jnp.exp(real("poisson_log", K)[z])), COUNT),
            (dist.Poisson(jnp.where(z == 0, positive("selected0"), positive("selected1"))), COUNT),
            (dist.Exponential(positive("exponential", K)[z]), TIME),
            (dist.Geometric(probability("geometric", K)[z]), COUNT),
        ]
    )


def normals():
    observe(
        lambda z: [
            (dist.Normal(real("mean", K)[z], positive("sd", K)[z]), X),
            (dist.Normal(real("mean_a", K)[z], jnp.sqrt(positive("variance", K)[z])), X),
            (dist.Normal(real("mean_b", K)[z], jnp.exp(real("log_sd", K))[z]), X),
            (dist.Normal(real("mean_c", K)[z], positive("precision", K)[z] ** -0.5), X),
            (dist.Normal(real("mean_d", K)[z], positive("tied_sd")), X),
            (dist.LogNormal(real("log_mean", K)[z], positive("log_spread", K)[z]), TIME),
        ]
    )


def multivariate_normals():
    tril = numpyro.param("tril", jnp.tile(jnp.eye(D), (K, 1, 1)), constraint=constraints.lower_cholesky)
    observe(
        lambda z: [
            (dist.MultivariateNormal(real("centre", K, D)[z], scale_tril=tril[z]), V),
            (dist.MultivariateNormal(real("centre_a", K, D)[z], precision_matrix=definite("inverse", K, D, D)[z]), V),
            (dist.Normal(real("centre_b", K, D)[z], positive("column_sd", D)).to_event(1), V),
        ]
    )


def regressions():
    observe(
        lambda z: [
            (dist.Normal((DESIGN * real("coefficients", K, 3)[z]).sum(-1), positive("residual_sd", K)[z]), X),
            (dist.Normal(real("intercept", K)[z] + V @ real("shared_slopes", D), 1.5), X),
        ]
    )


def conjugate():
    p = {
        name: prior(name, fn)
        for name, fn in {
            "dirichlet_categorical": dist.Dirichlet(jnp.full(3, 3.0)),
            "dirichlet_multinomial": dist.Dirichlet(jnp.full(3, 3.0)),
            "beta_bernoulli": dist.Beta(2.0, 4.0),
            "beta_binomial": dist.Beta(2.0, 4.0),
            "beta_geometric": dist.Beta(2.0, 4.0),
            "gamma_poisson": dist.Gamma(3.0, 2.0),
            "gamma_exponential": dist.Gamma(3.0, 2.0),
            "gamma_precision": dist.Gamma(3.0, 2.0),
            "inverse_gamma_variance": dist.InverseGamma(3.0, 2.0),
            "normal_mean": dist.Normal(1.0, 0.5),
            "normal_log_mean": dist.Normal(1.0, 0.5),
            "normal_centre": dist.MultivariateNormal(jnp.ones(D), precision_matrix=PRIOR_MATRIX),
            "wishart_precision": dist.Wishart(6.0, scale_matrix=np.linalg.inv(PRIOR_MATRIX)),
            "inverse_wishart_covariance": dist.InverseWishart(6.0, scale_matrix=PRIOR_MATRIX),
            "ridge": dist.Normal(jnp.zeros(3), 0.5).to_event(1),
        }.items()
    }
    observe(
        lambda z: [
            (dist.Categorical(p["dirichlet_categorical"][z]), LABEL),
            (dist.Multinomial(TRIALS, p["dirichlet_multinomial"][z]), TALLY),
            (dist.Bernoulli(p["beta_bernoulli"][z]), BIT),
            (dist.Binomial(TRIALS, p["beta_binomial"][z]), COUNT),
            (dist.Geometric(p["beta_geometric"][z]), COUNT),
            (dist.Poisson(p["gamma_poisson"][z]), COUNT),
            (dist.Exponential(p["gamma_exponential"][z]), TIME),
            (dist.Normal(0.0, 1 / jnp.sqrt(p["gamma_precision"][z])), X),
            (dist.Normal(0.0, jnp.sqrt(p["inverse_gamma_variance"][z])), X),
            (dist.Normal(p["normal_mean"][z], 1.0), X),
            (dist.LogNormal(p["normal_log_mean"][z], 1.0), TIME),
            (dist.MultivariateNormal(p["normal_centre"][z], jnp.eye(D)), V),
            (dist.MultivariateNormal(jnp.zeros(D), precision_matrix=p["wishart_precision"][z]), V),
            (dist.MultivariateNormal(jnp.zeros(D), p["inverse_wishart_covariance"][z]), V),
            (dist.Normal((DESIGN * p["ridge"][z]).sum(-1), 1.0), X),
        ]
    )


def conjugate_start():
    start = {name: softmax(noise(name, K, 3) / 3, axis=1) for name in CONJUGATE if name.startswith("dirichlet")}
    start |= {name: expit(noise(name, K) / 3) for name in CONJUGATE if name.startswith(("beta", "gamma", "normal"))}
    start |= {name: np.stack([np.eye(D), PRIOR_MATRIX]) for name in CONJUGATE if "wishart" in name}
    start |= {"inverse_gamma_variance": np.array([1.0, 2.0]), "normal_centre": noise("centre", K, D) / 3}
    return start | {"w": np.array([0.4, 0.6]), "ridge": noise("ridge", K, 3) / 3}


def mean(r, values):
    return r.T @ values / r.sum(0).reshape(K, *[1] * (values.ndim - 1))


def variance(r, values):
    return mean(r, values**2) - mean(r, values) ** 2


def scatter(r):
    return np.einsum("nk,ni,nj->kij", r, V, V)


def covariance(r):
    return np.stack([np.cov(V.T, aweights=weights, ddof=0) for weights in r.T])


def normalized(values):
    return values / values.sum(-1, keepdims=True)


def least_squares(r, ridge=0.0):
    return np.stack([np.linalg.solve((DESIGN.T * w) @ DESIGN + ridge * np.eye(3), (DESIGN.T * w) @ X) for w in r.T])


def matrix_counts(r, extra):
    return (r.sum(0) + extra)[:, None, None]


COUNTS = {
    "w": lambda r: r.mean(0),
    "categorical": lambda r: mean(r, np.eye(3)[LABEL]),
    "table": lambda r: normalized(np.einsum("nk,nb,nl->kbl", r, np.eye(2)[BIT], np.eye(3)[LABEL])),
    "multinomial": lambda r: mean(r, TALLY) / TRIALS,
    "bernoulli": lambda r: mean(r, BIT),
    "bernoulli_logits": lambda r: logit(mean(r, BIT)),
    "binomial": lambda r: mean(r, COUNT) / mean(r, TRIALS + BIT),
    "poisson": lambda r: mean(r, COUNT),
    "poisson_log": lambda r: np.log(mean(r, COUNT)),
    "selected0": lambda r: mean(r, COUNT)[0],
    "selected1": lambda r: mean(r, COUNT)[1],
    "exponential": lambda r: 1 / mean(r, TIME),
    "geometric": lambda r: 1 / (1 + mean(r, COUNT)),
}
NORMALS = {
    "mean": lambda r: mean(r, X),
    "sd": lambda r: np.sqrt(variance(r, X)),
    "variance": lambda r: variance(r, X),
    "log_sd": lambda r: np.log(variance(r, X)) / 2,
    "precision": lambda r: 1 / variance(r, X),
    "tied_sd": lambda r: np.sqrt(r.mean(0) @ variance(r, X)),
    "log_mean": lambda r: mean(r, np.log(TIME)),
    "log_spread": lambda r: np.sqrt(variance(r, np.log(TIME))),
}
MULTIVARIATE = {
    "centre": lambda r: mean(r, V),
    "tril": lambda r: np.linalg.cholesky(covariance(r)),
    "inverse": lambda r: np.linalg.inv(covariance(r)),
    "column_sd": lambda r: np.sqrt(r.mean(0) @ variance(r, V)),
}
CONJUGATE = {
    "dirichlet_categorical": lambda r: normalized(r.T @ np.eye(3)[LABEL] + 2),
    "dirichlet_multinomial": lambda r: normalized(r.T @ TALLY + 2),
    "beta_bernoulli": lambda r: (BIT @ r + 1) / (r.sum(0) + 4),
    "beta_binomial": lambda r: (COUNT @ r + 1) / (TRIALS * r.sum(0) + 4),
    "beta_geometric": lambda r: (r.sum(0) + 1) / ((COUNT + 1) @ r + 4),
    "gamma_poisson": lambda r: (COUNT @ r + 2) / (r.sum(0) + 2),
    "gamma_exponential": lambda r: (r.sum(0) + 2) / (TIME @ r + 2),
    "gamma_precision": lambda r: (r.sum(0) / 2 + 2) / (X**2 @ r / 2 + 2),
    "inverse_gamma_variance": lambda r: (X**2 @ r / 2 + 2) / (r.sum(0) / 2 + 4),
    "normal_mean": lambda r: (X @ r + 4) / (r.sum(0) + 4),
    "normal_log_mean": lambda r: (np.log(TIME) @ r + 4) / (r.sum(0) + 4),
    "normal_centre": lambda r: np.stack(
        [np.linalg.solve(w.sum() * np.eye(D) + PRIOR_MATRIX, w @ V + PRIOR_MATRIX.sum(1)) for w in r.T]
    ),
    "wishart_precision": lambda r: matrix_counts(r, 6 - D - 1) * np.linalg.inv(scatter(r) + PRIOR_MATRIX),
    "inverse_wishart_covariance": lambda r: (scatter(r) + PRIOR_MATRIX) / matrix_counts(r, 6 + D + 1),
}
CLOSED_FORMS = {counts: COUNTS, normals: NORMALS, multivariate_normals: MULTIVARIATE, conjugate: CONJUGATE}


@functools.cache
def first_step(model):
    """The responsibilities at the start, and the fit one step later."""
    start = conjugate_start() if model is conjugate else evaluate(model).params
    _, responsibilities = mixture_posterior(model, start, n_rows=N, k=K)
    return responsibilities, em_steps(model, init=start)


@pytest.mark.parametrize(("model", "name"), [(model, name) for model, table in CLOSED_FORMS.items() for name in table])
def test_closed_form_update(model, name):
    responsibilities, fit = first_step(model)
    assert_allclose(fit.params[name], CLOSED_FORMS[model][name](responsibilities), rtol=1e-8, atol=1e-12)
    assert update_of(fit, name) == ("weighted least squares" if name == "normal_centre" else "closed form")


def test_categorical_logits_are_updated_up_to_a_shift():
    r, fit = first_step(counts)
    assert_allclose(softmax(fit.params["categorical_logits"], axis=1), COUNTS["categorical"](r), rtol=1e-8)
    assert update_of(fit, "categorical_logits") == "closed form"
    assert fit.n_parameters == 1 + 4 + 4 + 8 + 4 + 8 * K


def test_columns_in_a_plate_are_updated_like_columns_in_an_event():
    def plated():
        w, centre, sd = simplex("w", K), real("centre_b", K, D), positive("column_sd", D)
        with numpyro.plate("rows", N, dim=-2):
            z = numpyro.sample("z", dist.Categorical(w))
            with numpyro.plate("columns", D) as column:
                numpyro.sample("v", dist.Normal(centre[z, column], sd), obs=V)

    r, fit = evaluate(plated).marginals()["z"][:, 0], em_steps(plated)
    assert_allclose(fit.params["centre_b"], mean(r, V), rtol=1e-8)
    assert_allclose(fit.params["column_sd"], MULTIVARIATE["column_sd"](r), rtol=1e-8)
    assert update_of(fit, "centre_b") == update_of(fit, "column_sd") == "closed form"


def test_regression_per_component_is_weighted_least_squares():
    r, fit = first_step(regressions)
    coefficients = least_squares(r)
    squares = (r * (X[:, None] - DESIGN @ coefficients.T) ** 2).sum(0)
    assert_allclose(fit.params["coefficients"], coefficients, rtol=1e-8)
    assert_allclose(fit.params["residual_sd"], np.sqrt(squares / r.sum(0)), rtol=1e-8)
    assert update_of(fit, "coefficients") == "weighted least squares"


def test_intercepts_and_shared_slopes_are_solved_together():
    r, fit = first_step(regressions)
    root = np.sqrt(r.ravel())
    design = np.column_stack([np.tile(np.eye(K), (N, 1)), V.repeat(K, axis=0)])
    expected = np.linalg.lstsq(design * root[:, None], X.repeat(K) * root)[0]
    assert_allclose(np.r_[fit.params["intercept"], fit.params["shared_slopes"]], expected, rtol=1e-8)
    assert update_of(fit, "shared_slopes") == "weighted least squares"


def test_normal_prior_on_coefficients_is_a_ridge():
    r, fit = first_step(conjugate)
    assert_allclose(fit.params["ridge"], least_squares(r, ridge=4.0), rtol=1e-8)
    assert update_of(fit, "ridge") == "weighted least squares"


def with_statistics():
    observe(
        lambda z: [
            (dist.Gamma(positive("shape", K)[z], positive("rate", K)[z]), TIME),
            (dist.Beta(positive("alpha", K)[z], positive("beta", K)[z]), SHARE),
            (dist.Dirichlet(positive("concentration", K, 3)[z]), SHARES),
            (dist.VonMises(real("direction", K)[z], positive("kappa", K)[z]), ANGLE),
        ]
    )


def without_statistics():
    observe(
        lambda z: [
            (dist.StudentT(4.0, real("location", K)[z], positive("spread", K)[z]), X),
            (dist.Weibull(positive("life", K)[z], positive("wear", K)[z]), TIME),
            (dist.Bernoulli(logits=(DESIGN * real("logistic", K, 3)[z]).sum(-1)), BIT),
        ]
    )


@pytest.mark.parametrize("name", ["shape", "rate", "alpha", "beta", "concentration", "kappa"])
def test_families_with_statistics_use_them(name):
    assert update_of(first_step(with_statistics)[1], name) == "numerical on sufficient statistics"


def test_step_on_statistics_reaches_the_weighted_maximum():
    r, fit = first_step(with_statistics)

    def loss(logs):
        return -r[:, 0] @ stats.gamma.logpdf(TIME, np.exp(logs[0]), scale=np.exp(-logs[1]))

    expected = np.exp(optimize.minimize(loss, [0.0, 0.0], method="Nelder-Mead", tol=1e-10).x)
    assert_allclose([fit.params["shape"][0], fit.params["rate"][0]], expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["location", "spread", "life", "wear", "logistic"])
def test_other_distributions_are_updated_numerically(name):
    assert update_of(first_step(without_statistics)[1], name) == "numerical"


@pytest.mark.parametrize("model", [with_statistics, without_statistics])
def test_numerical_steps_never_lose_likelihood(model):
    fit = em_steps(model, n=5)
    scores, _ = mixture_posterior(model, fit.params, n_rows=N, k=K)
    assert_descends(fit)
    assert fit.log_likelihood > first_step(model)[1].log_likelihood > evaluate(model).log_likelihood
    assert_allclose(fit.log_likelihood, scores.sum(), rtol=1e-9)
