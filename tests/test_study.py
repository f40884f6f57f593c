"""Comparing methods from the same starts, against EM and projected gradient descent written out in NumPy."""

from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import emppl
from emppl import study

PATTERNS = np.array(list(product([0, 1], repeat=4)))
TRUTH = {"w": np.array([0.4, 0.6]), "p": np.array([[0.9, 0.8, 0.9, 0.7], [0.1, 0.2, 0.3, 0.1]])}


def joint(params):
    return np.where(PATTERNS[:, None], params["p"], 1 - params["p"]).prod(-1) * params["w"]


FREQUENCY = joint(TRUTH).sum(1)
ARGUMENTS = PATTERNS, FREQUENCY, 2
MEAN = FREQUENCY @ PATTERNS
# One class on the overall mean, and a light one that leans against the correlations, so that its weight should fall.
TRAP = {"w": np.array([0.01, 0.99]), "p": np.array([[0.9, 0.1, 0.1, 0.9], MEAN])}
mixture = emppl.em(study.bernoulli_mixture)


def evaluated(params, frequency=FREQUENCY):
    return mixture.options(init=params, max_iter=0).fit(PATTERNS, frequency, 2)


@pytest.fixture(scope="module")
def from_the_trap():
    methods = {"gd": emppl.GD(step=0.02), "em": "em", "auto": "auto"}
    return study.compare(mixture.options(max_iter=500), *ARGUMENTS, methods=methods, starts=[TRAP, TRUTH])


def test_gradient_descent_is_trapped_where_em_is_not(from_the_trap):
    runs = from_the_trap.table.query("start == 0").set_index("method")
    assert runs["converged"].to_dict() == {"gd": False, "em": True, "auto": True}
    assert runs["used"].to_dict() == {"gd": 1, "em": 2, "auto": 2}
    assert runs["dead"].to_dict() == {"gd": 1, "em": 0, "auto": 0}
    independent = np.where(PATTERNS, MEAN, 1 - MEAN).prod(1)
    np.testing.assert_allclose(runs["gap"], [stats.entropy(FREQUENCY, independent), 0, 0], atol=1e-8)


def test_summary_and_plot_show_the_runs(from_the_trap):
    summary = from_the_trap.summary()
    assert summary["with_dead"].to_dict() == {"gd": 1, "em": 0, "auto": 0}
    assert summary["mean_used"].tolist() == [1.5, 2, 2]
    assert "with_dead" in repr(from_the_trap)
    plt.switch_backend("agg")
    figure = from_the_trap.plot()
    bars, gaps = figure.axes
    plt.close(figure)
    assert [bar.get_height() for bar in bars.patches] == [1, 1, 2, 2]
    crosses = [y for line in gaps.lines if line.get_marker() == "x" for y in line.get_ydata()]
    assert crosses == [summary.loc["gd", "worst_gap"]]


def test_methods_share_their_starts_and_the_seed_sets_them():
    def scores(seed):
        table = study.compare(mixture.options(max_iter=0, seed=seed), *ARGUMENTS, starts=3).table
        return table.pivot(index="start", columns="method", values="log_likelihood")

    first = scores(0)
    assert first["em"].equals(first["gd"]) and first["em"].nunique() == 3
    assert first.equals(scores(0)) and not first.equals(scores(1))


def test_gaps_are_for_each_observation():
    table = study.compare(mixture.options(max_iter=0), PATTERNS, 50 * FREQUENCY, 2, starts=[TRAP, TRUTH]).table
    np.testing.assert_allclose(table["gap"], [stats.entropy(FREQUENCY, joint(TRAP).sum(1)), 0] * 2, atol=1e-12)


def test_random_probabilities_are_uniform():
    starts = study.random_starts(mixture, 200, *ARGUMENTS)
    for values in ([start["w"][0] for start in starts], np.ravel([start["p"] for start in starts])):
        assert stats.kstest(values, "uniform").pvalue > 0.01


def test_usage_weighs_the_rows_and_counts_copies_once():
    found = study.usage(evaluated(TRUTH))
    np.testing.assert_allclose(found.shares, TRUTH["w"])
    assert (found.used, found.dead) == (2, 0)
    copies = study.usage(evaluated({"w": [0.3, 0.7], "p": [MEAN, MEAN]}))
    assert (copies.used, copies.dead) == (1, 0)


def test_iterates_follow_the_textbook_updates():
    start = {"w": np.array([0.3, 0.7]), "p": np.array([[0.6, 0.5, 0.7, 0.4], [0.3, 0.4, 0.2, 0.5]])}

    def em_step(params, mass):
        return {"w": mass.sum(0), "p": mass.T @ PATTERNS / mass.sum(0)[:, None]}

    def gd_step(params, mass):
        w, p = params["w"] + 0.02 * mass.sum(0) / params["w"], params["p"]
        return {"w": w - (w.sum() - 1) / 2, "p": p + 0.02 * (mass.T @ PATTERNS - mass.sum(0)[:, None] * p) / (p - p**2)}

    for method, step in (("em", em_step), (emppl.GD(step=0.02), gd_step)):
        path, params = study.iterates(mixture.options(method=method, init=start, max_iter=4), *ARGUMENTS), start
        assert len(path["w"]) == 5
        for w, p in zip(path["w"], path["p"], strict=True):
            np.testing.assert_allclose(np.c_[w, p], np.c_[params["w"], params["p"]], rtol=1e-9)
            params = step(params, FREQUENCY[:, None] * joint(params) / joint(params).sum(1, keepdims=True))


def test_trials_measure_the_divergence_from_each_truth():
    before = study.bernoulli_trials(2, 4, 3, "em", max_iter=0).table
    after = study.bernoulli_trials(2, 4, 3, "auto").table
    assert after["start"].tolist() == [0, 1, 2] and after["log_likelihood"].nunique() == 3
    np.testing.assert_allclose(after["gap"], 0, atol=1e-8)
    np.testing.assert_allclose(before["gap"], after["log_likelihood"] - before["log_likelihood"], atol=1e-8)


def test_a_collapsed_run_does_not_set_the_best():
    def gaussians(x):
        w = numpyro.param("w", np.ones(2) / 2, constraint=dist.constraints.simplex)
        mu = numpyro.param("mu", np.zeros(2))
        sd = numpyro.param("sd", np.ones(2), constraint=dist.constraints.positive)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(w))
            numpyro.sample("x", dist.Normal(mu[z], sd[z]), obs=x)

    x = np.random.default_rng(0).normal(np.repeat([0.0, 6.0], 20))
    spike = {"w": [0.1, 0.9], "mu": [x[0], 3.0], "sd": [1e-4, 3.0]}
    starts = [spike, *study.random_starts(gaussians, 1, x)]
    table = study.compare(gaussians, x, methods=["em"], starts=starts).table
    assert table["collapsed"].tolist() == [True, False]
    np.testing.assert_array_equal(table["gap"], [np.nan, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: study.compare(mixture, *ARGUMENTS, starts=0), "starts"),
        (lambda: study.compare(mixture, *ARGUMENTS, starts=[]), "one start"),
        (lambda: study.compare(mixture, *ARGUMENTS, methods=["newton"]), "method"),
        (lambda: study.compare(mixture, *ARGUMENTS, starts=[TRUTH | {"p": 0.0}]), "probability 0"),
        (lambda: study.usage(evaluated(TRUTH), "class"), "discrete latents are: z"),
        (lambda: study.iterates(mixture, *ARGUMENTS), "method='em'"),
        (lambda: study.bernoulli_trials(2, 4, 0), "trials"),
    ],
)
def test_bad_requests_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
