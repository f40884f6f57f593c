"""`emppl.select`, and the figures of a fit."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import N, gaussian_mixture, gaussian_mixture_terms, hmm, noise
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.control_flow import scan
from results_data import COUNTS, SERIES, X, frequencies
from scipy.special import entr, softmax

import emppl
from emppl.selection import _simulated

QUICK = emppl.em(gaussian_mixture, starts=2, method="accelerated")


@pytest.fixture(scope="module")
def selection():
    return emppl.select(QUICK, X, k=range(1, 4))


def test_the_table_holds_each_fits_criteria(selection):
    table, fit = selection.table, selection.fits[2]
    entropy = entr(softmax(gaussian_mixture_terms(fit.params, X), axis=1)).sum()
    assert (selection.best_value, selection.best) == (2, fit)
    assert list(table["n_parameters"]) == [2, 5, 8]
    assert_allclose(table.loc[2, ["bic", "entropy", "icl"]].astype(float), [fit.bic, entropy, fit.bic + 2 * entropy])
    assert repr(selection).startswith("BIC chooses k = 2")
    lines = {line.get_label(): line.get_ydata() for line in selection.plot().axes[0].lines}
    assert_array_equal(lines["ICL"], table["icl"])


def test_a_collapsed_fit_is_never_chosen():
    with pytest.warns(emppl.ConvergenceWarning):
        found = emppl.select(QUICK, x=np.arange(N) % 2.0, over={"k": [1, 2]})
    assert found.table.loc[2, "bic"] < found.table.loc[1, "bic"]
    assert found.best_value == 1


def test_the_ratio_test_rejects_one_component_only_where_there_are_two(selection):
    test = selection.test(1, replicates=9)
    assert_allclose(test.statistic, 2 * np.diff(selection.table["log_likelihood"])[0])
    assert test.p_value == 0.1
    assert 0 < np.median(test.replicates) < 8
    assert emppl.select(QUICK, noise("one", N), k=[1, 2]).test(1, 2, replicates=9).p_value > 0.1


def test_a_simulated_series_keeps_its_gaps_and_is_what_gets_fitted(chain):
    (data,) = _simulated(chain, 1, np.random.default_rng(0))
    assert_array_equal(np.isnan(data["y"]), np.isnan(SERIES))
    estimator = emppl.em(hmm, init=chain, max_iter=0)
    refit = emppl.Selection("k", {2: chain}, "bic", estimator)._refit(chain, data, np.random.default_rng(0))
    assert_allclose(refit.log_likelihood, chain.score_samples(data["y"]).sum())
    assert abs(refit.log_likelihood - chain.log_likelihood) > 0.1


def test_a_simulated_reversed_scan_is_fitted_in_its_own_order():
    def trend(y):
        slope = numpyro.param("slope", 0.0)

        def step(carry, now):
            return carry, numpyro.sample("y", dist.Normal(slope * now[0], 0.1), obs=now[1])

        scan(step, None, (np.arange(9.0), y), reverse=True)

    y = 2 * np.arange(9.0)
    (data,) = _simulated(emppl.em(trend).fit(y), 1, np.random.default_rng(0))
    assert_allclose(emppl.em(numpyro.handlers.condition(trend, data)).fit(y).params["slope"], 2, atol=0.05)


def test_what_cannot_be_selected_or_tested_is_refused(selection):
    with pytest.raises(ValueError, match="exactly one argument to vary"):
        emppl.select(QUICK, X, k=2)
    with pytest.raises(ValueError, match="criterion must be"):
        emppl.select(QUICK, X, k=range(1, 3), criterion="waic")
    with pytest.raises(ValueError, match=r"try test\(1, 2\)"):
        selection.test(2, 1)
    with pytest.raises(ValueError, match="two of the fitted values"):
        selection.test(3)
    with pytest.raises(emppl.ModelError, match="'code' has weights"):
        _simulated(emppl.em(frequencies).fit(COUNTS), 1, np.random.default_rng(0))


def test_a_chains_marginals_are_drawn_along_time(chain):
    (axes,) = chain.plot_marginals().axes
    lowest = axes.collections[0].get_paths()[0]
    drawn = [lowest.contains_point((step + 0.5, 0.5)) for step in range(N)]
    assert_array_equal(drawn, chain.marginals()["z"][:, 0] > 0.5)
    with pytest.raises(ValueError, match="no discrete latent 'y'"):
        chain.plot_marginals("y")
    with pytest.raises(ValueError, match="sequence must be"):
        chain.plot_marginals(sequence=1)


def test_starts_and_convergence_are_drawn(selection):
    fit = selection.fits[3]
    (axes,) = fit.plot_starts().axes
    heights = np.concatenate([line.get_ydata() for line in axes.lines if not line.get_label().startswith("_")])
    assert_allclose(np.sort(heights), np.sort(fit.starts["objective"] - fit.starts["objective"].min()))
    bound, achieved = fit.plot_convergence().axes[0].lines
    assert (achieved.get_ydata() <= bound.get_ydata()).all()
