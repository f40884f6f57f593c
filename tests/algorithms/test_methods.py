"""The property that defines each method."""

from itertools import pairwise

import numpy as np
import pytest
from problems import (
    DEATH_NOTICE_OBJECTIVE,
    Altered,
    GaussianMixture,
    LatentClasses,
    PoissonMixture,
    Smooth,
    Wrapped,
    cosine_saddle,
    iterative,
    quadratic,
    two_clusters,
)

from emppl.algorithms import GD, GEM, SPESO, Accelerated, Descent, Status, minimize
from emppl.errors import FitError, ModelError

DEATHS = PoissonMixture()
START = DEATHS.unconstrain([0.5, 3.0, 1.0])


def path(surrogate, x0, method, steps):
    run = Descent(surrogate, x0, method, tol=0)
    return [run.bound] + [run.advance(1).bound for _ in range(steps)]


def test_acceleration_needs_at_most_24_passes_on_the_death_notices():
    runs = [Descent(DEATHS, start, "accelerated").advance() for start in DEATHS.random_starts(100)]
    assert all(run.converged and abs(run.objective - DEATH_NOTICE_OBJECTIVE) < 1e-7 for run in runs)
    assert np.mean([run.n_passes for run in runs]) <= 24


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_acceleration_at_a_boundary_optimum(seed, real):
    model = LatentClasses.simulate(120, 7, 3, seed, real=real)
    fast = minimize(model, model.random_start(seed))
    slow = Descent(model, model.random_start(seed), "em", max_iter=1000).advance()
    assert fast.certificate.kind == "boundary"
    assert fast.n_passes <= 1.5 * slow.n_passes
    # Nothing was flung so far that EM would still find a way down.
    assert Descent(model, fast.x, "em", tol=0, max_iter=200).advance().objective > fast.objective - 1e-7


@pytest.mark.parametrize("method", ["em", "accelerated"])
def test_a_weight_that_creeps_off_the_boundary_is_not_convergence(method):
    model = GaussianMixture(two_clusters(gap=1.5), 2, sd=1.0)
    floorless = Wrapped(
        model, lambda b: Altered(b, minimize=lambda: np.r_[np.log(b.counts.mean(axis=1)), b.minimize()[2:]])
    )
    best = minimize(model, model.start([-1, 1]))
    run = Descent(floorless, model.start([model.y.mean(), 1.0], weights=[1, 1e-25]), method).advance()
    assert run.converged and run.objective == pytest.approx(best.objective, abs=1e-6)
    assert run.escapes == (method == "accelerated")


@pytest.mark.parametrize("overshoot", [0.3, 3, 30])
def test_acceleration_survives_a_poor_proposal_and_never_pays_for_the_minimizer(overshoot):
    surrogate = Wrapped(iterative(DEATHS, overshoot), lambda bound: Altered(bound, minimize=None))
    run = Descent(surrogate, START, "accelerated").advance()
    assert run.converged and run.n_passes < 80
    assert run.objective == pytest.approx(DEATH_NOTICE_OBJECTIVE, abs=1e-7)


def test_acceleration_steps_back_from_outside_the_domain():
    outside = []

    def function(x):
        outside.append(x[0] < -0.1)
        return np.nan if outside[-1] else np.hypot(0.1, x[0])

    result = minimize(Smooth(function, lambda x: x / np.hypot(0.1, x), 10.0), [5.0])
    assert any(outside) and result.converged and abs(result.x[0]) < 1e-6


def test_acceleration_with_100_000_parameters_in_mixed_units():
    rng = np.random.default_rng(0)
    complete = 10 ** rng.uniform(-12, 12, 100_000)
    observed = complete * rng.choice([0.002, 0.3, 1.0], len(complete))
    problem = Smooth(lambda x: 1e5 + observed @ x**2 / 2, lambda x: observed * x, complete)
    run = Descent(problem, rng.normal(size=len(complete)) / np.sqrt(complete), Accelerated(memory=5)).advance()
    assert run.converged and run.n_passes < 100 and run.objective - 1e5 < 1e-6


def test_gem_takes_the_first_iterate_with_sufficient_decrease():
    # g has curvature 2, so going a share s of the way gains (2s - s²) / 4 times the squared gradient.
    problem = iterative(quadratic(np.eye(1), 2.0), 1)
    for alpha, share in [(0.18, 0.5), (0.23, 0.75), (0.249, 1.0)]:
        assert Descent(problem, [1.0], GEM(alpha=alpha)).advance(1).x == [1 - share / 2]
    with pytest.raises(FitError, match=r"alpha=0\.25 or less"):
        minimize(problem, [1.0], GEM(alpha=0.26))


@pytest.mark.parametrize("own_iterates", [False, True])
@pytest.mark.parametrize("bounded", [False, True])
def test_gem_keeps_within_its_errors_without_minimizing(own_iterates, bounded):
    curvature = np.eye(6) + np.ones((6, 6)) + np.diag(np.arange(6.0))
    problem = quadratic(0.1 * curvature, curvature)
    method = GEM(errors=lambda k: 0.5 / k**2, mu=1.0 if bounded else None)
    bounds = path(iterative(problem, 1) if own_iterates else problem, np.arange(6.0) - 1, method, 20)
    shares = [
        (old.evaluate(new.x)[0] - old.evaluate(old.minimize())[0]) / method.errors(k)
        for k, (old, new) in enumerate(pairwise(bounds), start=1)
    ]
    # Without mu the gap is an estimate, exact only if the inner descent is geometric.
    assert 1e-3 < max(shares) <= (1 if bounded or own_iterates else 5)


def test_gd_with_a_fixed_step_follows_the_formula():
    theta = DEATHS.constrain(START)
    probes = 1e-6 * np.eye(3)
    mean_loss = np.vectorize(lambda t: DEATHS.at(DEATHS.unconstrain(t)).objective / 1096, signature="(n)->()")
    gradient = (mean_loss(theta + probes) - mean_loss(theta - probes)) / 2e-6
    run = Descent(DEATHS, START, GD(step=0.02)).advance(1)
    np.testing.assert_allclose(DEATHS.constrain(run.x), theta - 0.02 * gradient, atol=1e-10)


def test_gd_is_projected_onto_a_boundary_optimum():
    model = PoissonMixture([70, 5, 8, 8, 5, 3, 1])
    run = Descent(model, START, "gd").advance()
    assert run.converged and model.constrain(run.x)[2] == pytest.approx(1e-10)
    assert run.objective == pytest.approx(minimize(model, START).objective, abs=1e-6)


def test_gd_with_too_long_a_step_keeps_its_best_point_and_never_converges():
    run = Descent(DEATHS, START, GD(step=3.0), max_iter=50).advance()
    assert run.status in (Status.MAX_ITER, Status.ROSE)
    assert run.objective == run.history["objective"].min() <= DEATHS.at(START).objective


def test_gd_refuses_a_surrogate_that_cannot_project():
    with pytest.raises(ModelError, match="Projectable"):
        minimize(cosine_saddle(2), [1.0, 1.0], "gd")


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("fixed_sd", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
def test_speso_splits_identical_components(unit, fixed_sd, symmetric):
    y = two_clusters()
    model = GaussianMixture((np.r_[y, -y] if symmetric else y) * unit, 2, sd=unit if fixed_sd else None)
    start = model.start([0, 0], [unit, unit])
    stuck = minimize(model, start, "em")
    assert stuck.x[2] == stuck.x[3]
    assert stuck.certificate.kind in (["saddle"] if fixed_sd else ["saddle", "flat"])
    for inner in ("em", "accelerated"):
        result = minimize(model, start, SPESO(inner=inner))
        assert (result.certificate.kind, result.certificate.escapes) == ("optimum", 1)
        np.testing.assert_allclose(np.sort(result.x[2:4]) / unit, [-3, 3], atol=0.2)


@pytest.mark.parametrize("size", [3, 20_000])
@pytest.mark.parametrize("side", [1, -1])
def test_speso_to_the_letter_jumps_gamma_over_m_against_the_gradient(size, side):
    start = np.r_[side * 1e-9, np.zeros(size - 1)]
    run = Descent(cosine_saddle(size), start, SPESO(eps=1e-4, gamma=0.6, M=1.5, inner="em")).advance(2)
    assert run.escapes == 1
    np.testing.assert_allclose(run.x, np.r_[side * 0.4, np.zeros(size - 1)], atol=1e-6)
    norms = run.advance().history["grad_norm"]
    assert run.converged and norms[-1] <= 1e-4 < norms[-2]


def test_speso_tolerates_curvature_above_minus_gamma():
    result = minimize(cosine_saddle(2), [0.0, 1.0], SPESO(eps=1e-8, gamma=1.01, M=1))
    assert result.converged and (result.certificate.kind, result.certificate.escapes) == ("saddle", 0)


def test_speso_doubles_m_until_the_jump_gains_what_is_promised():
    narrow = Smooth(lambda x: np.cos(50 * x[0]) / 2500 + 7, lambda x: -np.sin(50 * x) / 50, 1.0)
    run = Descent(narrow, [0.0], SPESO(eps=1e-9, gamma=0.9)).advance(2)
    gain = -np.diff(run.history["objective"])[-1]
    assert run.escapes == 1 and gain >= 0.9 * run.x[0] ** 2 / 3 > 0


def test_speso_leaves_a_saddle_where_a_short_jump_gains_less_than_rounding():
    shallow = Smooth(lambda x: 1e3 + 1e-2 * np.cos(x[0] / 10), lambda x: -1e-3 * np.sin(x / 10), 1.0)
    result = minimize(shallow, [0.0], "speso")
    assert result.certificate.escapes == 1 and result.objective == pytest.approx(1e3 - 1e-2, abs=1e-8)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GEM(alpha=0), "alpha"),
        (lambda: GEM(errors=0.1), "function"),
        (lambda: GD(step=-1), "step"),
        (lambda: Accelerated(memory=0), "memory"),
        (lambda: SPESO(gamma=np.nan), "gamma"),
        (lambda: SPESO(M=1), "needs gamma"),
        (lambda: SPESO(inner="speso"), "Unknown method"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
