"""Curvature against known matrices and EM's own rate, and each kind of point."""

import numpy as np
import pytest
from problems import GaussianMixture, LatentClasses, PoissonMixture, Smooth, quadratic, two_clusters

from emppl.algorithms import Descent, certify, escape, measure_curvature, minimize


def test_rate_is_the_rate_of_em():
    model = PoissonMixture()
    result = minimize(model, model.unconstrain([0.5, 3.0, 1.0]), "em")
    steps, certificate = result.history["step_norm"], result.certificate
    assert certificate.kind == "optimum"
    assert certificate.min_curvature == pytest.approx(1 - steps[-1] / steps[-2], rel=1e-3)
    assert certificate.rate == 1 - certificate.min_curvature
    assert certificate.em_step_norm == pytest.approx(steps[-1] * certificate.rate, rel=1e-3)
    assert certificate.grad_norm == pytest.approx(result.history["grad_norm"][-1])


@pytest.mark.parametrize("weakest", [1.0, 1e-4, 1e-8])
def test_known_hessians_in_mixed_units_with_strong_correlation(weakest):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    root = np.diag([1e-9, 1, 1e3, 1, 1e9]) @ rotation * np.sqrt([1, 1, 1, 0.5, weakest])
    values = np.array([0.9, 0.5, 0.3, 0.8, 0.05])
    hessian, complete = root * values @ root.T, root @ root.T
    problem = quadratic(hessian, complete, minimum=100.0)
    curvature = measure_curvature(problem, problem.at(np.zeros(5)))
    np.testing.assert_allclose(curvature.values, np.sort(values), rtol=1e-4)
    np.testing.assert_allclose(curvature.hessian(), hessian, rtol=1e-6)
    np.testing.assert_allclose(curvature.surrogate_hessian(), complete, rtol=1e-6)
    inverse_root = np.linalg.inv(root)
    np.testing.assert_allclose(curvature.covariance(), inverse_root.T / values @ inverse_root, rtol=1e-4)


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e8), (1e-3, 1e8)])
def test_standard_errors_of_separated_clusters(unit, origin):
    y = two_clusters(300, gap=40.0, share=0.2) * unit + origin
    model = GaussianMixture(y, 2)
    result = minimize(model, model.start(np.array([-20, 20]) * unit + origin, [unit, unit]))
    covariance = measure_curvature(model, model.at(result.x)).covariance()
    counts, sds = np.array([60, 240]), np.array([y[:60].std(), y[60:].std()])
    expected = [np.sqrt(np.sum(1 / counts)), 0, *sds / np.sqrt(counts), *1 / np.sqrt(2 * counts)]
    np.testing.assert_allclose(np.sqrt(covariance.diagonal()), expected, rtol=2e-4)


@pytest.mark.parametrize("mean", [0.0, 1e-300, 1e-17, 1e-11, 1e-6])
def test_a_mean_near_zero_says_nothing_of_its_scale(mean):
    y = two_clusters()
    model = GaussianMixture(np.r_[y, -y], 1)
    curvature = measure_curvature(model, model.at(model.start([mean], [model.y.std()])))
    np.testing.assert_allclose(curvature.values, [1, 1], rtol=1e-5)


@pytest.mark.parametrize(("least", "kind"), [(-0.05, "saddle"), (0.0, "flat"), (0.01, "optimum")])
def test_one_direction_among_100_000_in_a_few_dozen_passes(least, kind):
    rng = np.random.default_rng(0)
    complete = 10 ** rng.uniform(-12, 12, 100_000)
    observed = complete * np.r_[least, rng.uniform(0.1, 1, len(complete) - 1)]
    passes = []
    problem = Smooth(lambda x: passes.append(1) or 1e3 + observed @ x**2 / 2, lambda x: observed * x, complete)
    certificate = certify(problem, problem.at(np.zeros(len(complete))), converged=True)
    assert certificate.kind == kind and certificate.min_curvature == pytest.approx(least, abs=1e-6)
    assert len(passes) <= 61


@pytest.mark.parametrize("real", [False, True])
def test_krylov_agrees_with_dense_at_a_boundary_optimum(real):
    model = LatentClasses.simulate(200, 20, 8, 1, concentration=1.0, real=real)
    x = Descent(model, model.random_start(1), "accelerated").advance().x
    few, every = (measure_curvature(model, model.at(x), dense=dense) for dense in (None, True))
    assert not few.dense and few.smallest == pytest.approx(every.smallest, rel=1e-3)
    assert every.boundary[np.abs(x) > 25].all() and not every.boundary[np.abs(x) < 10].any()
    assert every.boundary.any() and every.smallest > 0.01


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("logit", [-25.0, -800.0])
def test_a_probability_of_zero_is_a_boundary(real, logit):
    model = LatentClasses(np.c_[np.arange(50) < 20, np.zeros(50)], 1, real=real)
    bound = model.at(np.array([0, np.log(20 / 30), logit]))
    assert certify(model, bound, converged=True).kind == "boundary"
    assert measure_curvature(model, bound).boundary.tolist() == [False, False, True]


def test_a_boundary_that_em_would_leave_is_no_optimum():
    model = GaussianMixture(two_clusters(), 2, sd=1.0)
    bound = model.at(model.start([model.y.mean(), 3], weights=[1, 1e-18]))
    assert certify(model, bound, converged=True).kind == "saddle"
    assert escape(model, bound).objective < bound.objective - 1


def test_a_dead_component_is_left_out_and_is_no_saddle():
    model = GaussianMixture(np.random.default_rng(0).normal(0, 0.5, 100), 2, sd=1.0)
    result = minimize(model, model.start([0, 8], weights=[1, 1e-12]), "em")
    curvature = measure_curvature(model, model.at(result.x))
    assert result.certificate.kind in ("boundary", "flat")
    assert curvature.boundary[1] and (curvature.boundary | curvature.flat).tolist() == [False, True, False, True]


def test_more_parameters_than_cells_is_flat():
    model = LatentClasses.simulate(500, 3, 3, 0, concentration=3.0)
    result = minimize(model, model.random_start(0), "speso")
    assert (result.certificate.kind, result.certificate.escapes) == ("flat", 0)
    # Eleven parameters for seven free cells. A flat direction may end on a boundary.
    curvature = measure_curvature(model, model.at(result.x))
    assert len(curvature.flat_directions) + curvature.boundary.sum() == 4


def test_directions_that_the_surrogate_ignores_are_flat():
    # Only the sum of the first two coordinates matters, and the last not at all.
    complete = np.array([[1.0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    problem = quadratic(complete / 2, complete, minimum=10.0)
    bound = problem.at(np.array([2.0, -2, 0, 1]))
    curvature = measure_curvature(problem, bound)
    assert certify(problem, bound, converged=True).kind == "flat"
    assert curvature.flat.tolist() == [True, True, False, True]
    np.testing.assert_allclose(curvature.values, [0.5, 0.5], rtol=1e-6)


def test_a_shift_is_no_step_and_no_flat_direction():
    model = GaussianMixture(two_clusters(), 2)
    x = minimize(model, model.start([-1, 1], [1, 1])).x
    x[:2] += 7
    certificate = certify(model, model.at(x), converged=True)
    assert certificate.kind == "optimum" and certificate.em_step_norm < 1e-5
    assert escape(model, model.at(x)) is None


def test_curvature_at_the_last_point_is_measured_once():
    model = PoissonMixture()
    descent = Descent(model, np.array([0.0, 1, 0]), "speso").advance()
    passes = model.n_passes
    assert certify(descent.problem, descent.bound, converged=True).kind == "optimum" and model.n_passes == passes


@pytest.mark.parametrize("least", [0.9, 0.0, -0.01])
def test_krylov_space_ends_early_only_if_no_direction_can_be_flat_or_downward(least):
    values = np.linspace(0.9, 1.0, 400)
    values[123] = least
    problem = quadratic(np.diag(values), curvature=1.0)
    curvature = measure_curvature(problem, problem.at(np.zeros(400)))
    assert (len(curvature.values) < 8) == (least > 0)
    assert curvature.smallest == pytest.approx(least, abs=0.02 if least > 0 else 1e-6)
