"""`to_arviz`, through whichever ArviZ is installed."""

import subprocess
import sys

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import N, gaussian_mixture_terms, ragged_hmm, simplex
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.control_flow import scan
from results_data import COUNTS, SERIES, X, frequencies, normal
from scipy import stats
from scipy.special import logsumexp

import emppl
from emppl.results.export import pareto_k

OLD = az.__version__.startswith("0.")


@pytest.fixture(scope="module")
def data(mixture):
    return mixture.to_arviz(500, coords={"component": ["low", "high"]}, dims={"mu": ["component"]})


def test_the_posterior_is_one_labelled_set_of_laplace_draws(mixture, data):
    assert data.posterior["mu"].sizes == {"chain": 1, "draw": 500, "component": 2}
    assert "not MCMC" in data.posterior.attrs["approximation"]
    assert data.posterior.attrs["pareto_k"] < 0.5
    table = az.summary(data)
    assert table["r_hat"].astype(float).isna().all()
    assert_allclose(float(table.loc["mu[high]", "mean"]), mixture.params["mu"][1], atol=0.02)
    assert_allclose(data.posterior["sd"].std("draw")[0], mixture.stderr["sd"], 0.1)
    assert_allclose(data.posterior["w"].sum("w_dim_0"), 1)


def test_the_fit_itself_is_held(mixture, data):
    assert_allclose(data["estimate"]["mu"], mixture.params["mu"])
    assert_allclose(data["stderr"]["w"], mixture.stderr["w"])
    assert_array_equal(data["history"]["objective"], mixture.history["objective"])
    assert_array_equal(data["starts"]["fate"], mixture.starts["fate"])
    assert_array_equal(data["latent_marginals"]["z"].transpose("rows", "z_state"), mixture.marginals()["z"])
    assert_array_equal(data.observed_data["x"].transpose("rows"), X)


def test_log_likelihood_and_target_are_those_of_each_draw(data):
    jacobians = []
    for number in (0, 499):
        params = {name: data.posterior[name].values[0, number] for name in ("w", "mu", "sd")}
        rows = logsumexp(gaussian_mixture_terms(params, X), 1)
        assert_allclose(data.log_likelihood["x"][0, number], rows)
        jacobians.append(np.log(params["w"]).sum() + np.log(params["sd"]).sum() + rows.sum())
    assert_allclose(np.diff(data.sample_stats["lp"].values[0, [0, 499]]), np.diff(jacobians))


# ArviZ 0.23 calls pandas in a way that is deprecated.
@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_loo_is_near_aic_and_prefers_the_right_model(mixture, data):
    assert_allclose(getattr(az.loo(data), "elpd_loo" if OLD else "elpd"), -mixture.aic / 2, atol=1.5)
    single = emppl.em(normal).fit(X).to_arviz(500)
    assert single.posterior_predictive["x"].shape == (1, 500, N)
    assert np.ptp(single.posterior_predictive["x"].values[0, 0]) > 1
    assert list(az.compare({"one": single, "two": data}).index) == ["two", "one"]


def test_predictive_draws_are_fresh_data_from_the_model(data):
    drawn = data.posterior_predictive["x"].values[0]
    assert stats.ks_2samp(drawn[::10].ravel(), X).pvalue > 0.2
    assert abs(np.corrcoef(drawn.mean(0), X)[0, 1]) < 0.25


# ArviZ calls Matplotlib and xarray in ways that are deprecated.
@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning", "ignore:.*to_array is deprecated")
def test_arviz_plots_it(data):
    import matplotlib.pyplot as plt

    az.plot_forest(data)
    (az.plot_posterior if OLD else az.plot_dist)(data, var_names=["mu"])
    az.plot_ppc(data, num_pp_samples=5, mean=False) if OLD else az.plot_ppc_dist(data, num_samples=5)
    assert len(plt.get_fignums()) == 3


def test_weighted_rows_are_repeated_and_boundaries_are_held():
    data = emppl.em(frequencies).fit(COUNTS).to_arviz(100)
    codes = np.repeat(np.arange(4), COUNTS)
    assert_array_equal(data.observed_data["code"], codes)
    assert_allclose(data.log_likelihood["code"][0, 3], np.log(data.posterior["p"].values[0, 3, codes]))
    drawn = data.posterior_predictive["code"].values[0]
    assert_allclose(np.bincount(drawn.ravel()) / 100, COUNTS, atol=2.5)
    # Copies of one row are separate draws.
    assert np.ptp(drawn[:, -50:], axis=1).min() > 0
    assert data.posterior.attrs["held_fixed"] == "p[2]: boundary"


def test_one_sequence_has_no_loo_and_says_why(chain):
    data = chain.to_arviz(100)
    assert "form a single one" in data.posterior.attrs["no_log_likelihood"]
    with pytest.raises(TypeError, match=r"log.likelihood"):
        az.loo(data)
    with pytest.raises(emppl.ModelError, match="LOO needs several independent units"):
        chain.to_arviz(100, log_likelihood=True)
    assert_array_equal(data.observed_data["y"].transpose("time"), SERIES)
    drawn = data.posterior_predictive["y"].values[0]
    assert np.corrcoef(drawn[:, 1:].ravel(), drawn[:, :-1].ravel())[0, 1] > 0.4
    assert drawn.std(0).min() > 0.7


def test_sequences_are_units_and_padding_is_not_predicted():
    present = np.arange(50)[:, None] < [50, 40, 30, 50]
    y = np.nan_to_num(SERIES).reshape(4, 50).T
    fit = emppl.em(numpyro.handlers.scope(ragged_hmm, "a"), init={"a/mu": [0.0, 3.0]}).fit(y, present)
    data = fit.to_arviz(30)
    assert data.log_likelihood["a.y"].shape == (1, 30, 4)
    assert data.posterior_predictive["a.y"].dims == ("chain", "draw", "time", "a.sequences")
    assert_array_equal(np.isfinite(data.posterior_predictive["a.y"][0, 0]), present)
    assert (data.posterior_predictive["a.y"].values[0].std(0)[present] > 0.3).all()


def test_prior_sites_are_named_after_their_plates_and_conditioned_sites_stay():
    def model(x):
        sd = numpyro.sample("sd", dist.HalfNormal(100.0))
        with numpyro.plate("components", 2):
            mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(simplex("w", 2)))
            numpyro.sample("x", dist.Normal(mu[z], sd), obs=x, obs_mask=x > -1)

    data = emppl.em(numpyro.handlers.condition(model, {"sd": 0.8}), starts=1).fit(X).to_arviz(50)
    assert data.posterior["mu"].dims == ("chain", "draw", "components")
    assert list(data.posterior_predictive.data_vars) == ["x"]
    assert 1 < data.posterior_predictive["x"].values[0].std(0).min() < data.posterior_predictive["x"].std() < 2


def driven_steps():
    offset = numpyro.param("offset", 0.0)

    def step(carry, _):
        numpyro.sample("y", dist.Normal(offset + numpyro.sample("x", dist.Normal(0.0, 1.0)), 0.01))
        return carry, None

    scan(step, None, np.arange(4.0))


def test_a_scan_keeps_its_conditioned_covariates_and_its_scope_when_it_is_simulated():
    x = 100 * np.arange(1.0, 5)
    model = numpyro.handlers.scope(numpyro.handlers.condition(driven_steps, {"x": x, "y": x + 1}), "a", divider=".")
    draws = emppl.em(model).fit().to_arviz(50, log_likelihood=False).posterior_predictive["a.y"].to_numpy()[0]
    assert_allclose(draws.mean(0), x + 1, atol=0.01)
    assert_allclose(draws.std(0), 0.011, rtol=0.4)


def test_a_poor_approximation_is_flagged():
    fit = emppl.em(normal).fit(X[:2])
    attrs = fit.to_arviz(log_likelihood=False, posterior_predictive=False).posterior.attrs
    assert attrs["pareto_k"] > 0.5
    assert "compare_mcmc" in attrs["pareto_k_verdict"]


@pytest.mark.parametrize("shape", [0.2, 1.0])
def test_pareto_k_finds_the_shape_of_a_tail(shape):
    weights = stats.genpareto.ppf((np.arange(10_000) + 0.5) / 10_000, shape)
    assert_allclose(pareto_k(np.log(weights)), shape, atol=0.03)


@pytest.mark.parametrize(
    "options", [{"dims": {"nu": ["a"]}}, {"dims": {"mu": ["a", "b"]}}, {"coords": {"mu_dim_0": [1, 2, 3]}}]
)
def test_labels_that_do_not_fit_are_refused(mixture, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}= (names|gives)"):
        mixture.to_arviz(2, **options)


def test_importing_emppl_leaves_the_heavy_libraries_alone():
    code = "import sys, emppl; print(*{'arviz', 'matplotlib', 'xarray', 'h5netcdf'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
