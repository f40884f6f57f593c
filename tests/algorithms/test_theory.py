"""The theorems' inequalities, on problems whose constants are known."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pytest
from problems import (
    GaussianMixture,
    GeometricMedian,
    LatentClasses,
    PoissonMixture,
    Smooth,
    cosine_saddle,
    quadratic,
    two_clusters,
)

from emppl import theory
from emppl.algorithms import GEM, SPESO, Descent, minimize

# Every bound of f(x) = 0.01 x₀² / 2 + x₁² / 2 has curvature 2: L = mu = 2, the PL constant is 0.01, and f* = 0.
BOWL = quadratic(np.diag([0.01, 1.0]), 2.0)


def iterate(problem, x0, steps, method="em"):
    return Descent(problem, x0, method, tol=0, max_iter=steps).advance()


@pytest.mark.parametrize(
    ("problem", "size"),
    [
        (PoissonMixture(), 3),
        (GaussianMixture(two_clusters(), 2), 6),
        (LatentClasses.simulate(50, 3, 2, 0), 8),
        (GeometricMedian(np.eye(3)), 3),
        (cosine_saddle(3), 3),
    ],
)
def test_tangency_and_majorization(problem, size):
    x, *others = np.random.default_rng(0).normal(size=(30, size))
    bound = problem.at(x)
    value, gradient = bound.evaluate(x)
    slopes = [(problem.at(x + h).objective - problem.at(x - h).objective) / 2e-6 for h in 1e-6 * np.eye(size)]
    assert value == pytest.approx(bound.objective)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-5)
    lowest = bound.evaluate(bound.minimize())[0]
    assert all(bound.evaluate(y)[0] >= max(problem.at(y).objective, lowest) for y in others)


@pytest.mark.parametrize("eps", [1.0, 0.1, 0.01])
@pytest.mark.parametrize(
    ("problem", "x0", "constant", "f_star"), [(BOWL, [30.0, 1.0], 2, 0), (cosine_saddle(2), [1.5, 3.0], 1, -1)]
)
def test_both_rates_for_the_best_iterate(problem, x0, constant, f_star, eps):
    gap = problem.at(np.array(x0)).objective - f_star
    smooth = iterate(problem, x0, theory.smooth_iterations(L=constant, gap=gap, eps=eps))
    assert np.min(smooth.history["grad_norm"][:-1] ** 2) <= eps
    nonsmooth = iterate(problem, x0, theory.nonsmooth_iterations(mu=constant, gap=gap, eps=eps))
    assert np.min(nonsmooth.history["step_norm"][1:] ** 2) <= eps


def test_both_rates_are_attained_on_a_slope():
    # Each step down a slope of 1 under a bound of curvature 4 has length 1/4 and gains twice what the proofs need.
    run = iterate(Smooth(lambda x: x[0], np.ones_like, 4.0), [0.0], 40)
    found = theory.bounds(run, L=4, mu=4, f_star=-10)
    assert found.gradient_bound[-1] == 2 * found.best_gradient[-1] == 2
    assert found.step_bound[-1] == 2 * found.best_step[-1] == 1 / 8
    assert theory.smooth_iterations(L=4, gap=10, eps=1) == theory.nonsmooth_iterations(mu=4, gap=10, eps=1 / 16) == 80


def test_both_rates_on_a_real_mixture():
    # With equal weights held fixed and unit variances, g's curvature in each mean is its count, between 0 and n.
    model = GaussianMixture(two_clusters(gap=2.0), 2, sd=1.0)

    @dataclass
    class Means:
        x: np.ndarray

        def __post_init__(self):
            self.full = model.at(model.start(self.x))
            self.objective, self.gradient = self.full.objective, self.full.gradient[2:]
            counts.append(self.full.counts.sum(axis=1).min())

        def minimize(self):
            return self.full.minimize()[2:]

    counts = []
    run = iterate(type("Surrogate", (), {"at": Means}), [0.1, 0.2], 60)
    found = theory.bounds(run, L=len(model.y), mu=min(counts))
    assert np.all(found.best_gradient <= found.gradient_bound) and np.all(found.best_step <= found.step_bound)


def test_gem_keeps_the_rate_with_sufficient_decrease():
    found = theory.bounds(iterate(BOWL, [30.0, 1.0], 100, GEM(alpha=0.2)), L=1 / (2 * 0.2), f_star=0)
    assert np.all(found.best_gradient <= found.gradient_bound)


def test_function_value_rate_for_convex_objectives():
    quartic = Smooth(lambda x: x[0] ** 4 / 4, lambda x: x**3, 3.0)
    gaps = iterate(quartic, [1.0], 300).history["objective"]
    assert np.all(gaps <= [theory.convex_gap(t, L=3, radius=1) for t in range(301)])
    # A parabola of curvature L/2t is the hardest for iteration t, and comes within a constant of the bound.
    hardest = iterate(quadratic(np.eye(1) / 100, 1.0), [1.0], 50).objective
    assert 0.04 < hardest / theory.convex_gap(50, L=1, radius=1) <= 1


def test_linear_rate_under_polyak_lojasiewicz():
    # x² + 3 sin² x is not convex; L = 8 and the PL constant is 1/32.
    wavy = Smooth(lambda x: x[0] ** 2 + 3 * np.sin(x[0]) ** 2, lambda x: 2 * x + 3 * np.sin(2 * x), 8.0)
    for problem, x0, smoothness, pl in [(wavy, [2.5], 8, 1 / 32), (BOWL, [30.0, 1.0], 2, 0.01)]:
        gaps = iterate(problem, x0, 50).history["objective"]
        promised = [theory.linear_gap(t, L=smoothness, pl=pl, gap=gaps[0]) for t in range(51)]
        assert np.all(gaps <= promised)
    assert gaps[-1] > 0.5 * promised[-1]


@pytest.mark.parametrize("gamma", [0.1, 0.5, 0.99])
def test_the_jump_gains_what_is_promised_and_speso_ends_in_time(gamma):
    run = Descent(cosine_saddle(3), np.zeros(3), SPESO(eps=1e-3, gamma=gamma, M=1, inner="em")).advance()
    objective = run.history["objective"]
    assert run.escapes == 1 and objective[1] - objective[2] >= gamma**3 / 3
    assert run.converged and -np.cos(run.x[0]) > -gamma
    inner = theory.smooth_iterations(L=1, gap=2, eps=1e-6)
    assert run.n_iter <= theory.speso_iterations(M=1, gap=2, gamma=gamma, inner_iterations=inner)


def test_speso_counts_one_descent_more_than_jumps():
    assert theory.speso_iterations(M=2, gap=1, gamma=0.5, inner_iterations=10) == 970
    assert theory.speso_iterations(M=1, gap=0, gamma=1, inner_iterations=10) == 10


def test_estimates_are_marked_and_given_constants_are_not():
    result = minimize(BOWL, [30.0, 1.0], "em")
    estimated, given = theory.bounds(result), theory.bounds(result, L=2, mu=2, f_star=0, M=1, gamma=1)
    assert 1 <= estimated.L.value <= 2 <= estimated.mu.value <= 4
    assert np.all(estimated.best_gradient <= estimated.gradient_bound)
    assert list(estimated.table()) == [
        "best_gradient",
        "gradient_bound (estimate)",
        "best_step",
        "step_bound (estimate)",
    ]
    assert list(given.table()) == ["best_gradient", "gradient_bound", "best_step", "step_bound", "speso_bound"]
    np.testing.assert_allclose(given.speso_bound, 16 * given.gradient_bound)

    figure = theory.plot_bounds(result, L=2, f_star=0)
    lines = [axes.lines[0] for axes in figure.axes]
    plt.close(figure)
    assert [(line.get_linestyle(), "estimate" in line.get_label()) for line in lines] == [("-", False), ("--", True)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.smooth_iterations(L=1, gap=1, eps=0), "eps"),
        (lambda: theory.nonsmooth_iterations(mu=1, gap=-1, eps=1), "gap"),
        (lambda: theory.linear_gap(1, L=1, pl=2, gap=1), "exceed"),
        (lambda: theory.bounds(iterate(BOWL, [1.0, 1.0], 0)), "no iterations"),
        (lambda: theory.bounds(iterate(BOWL, [0.0, 0.0], 3)), "must be given"),
        (lambda: theory.bounds(iterate(BOWL, [1.0, 1.0], 3), f_star=1), "no lower bound"),
        (lambda: theory.bounds(iterate(BOWL, [1.0, 1.0], 3), M=1), "both"),
    ],
)
def test_bad_constants_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
