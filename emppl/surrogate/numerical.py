"""Numerical M-steps. Each takes a point to one where the bound is lower, or returns None."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from emppl.protocol import Vector

Evaluate = Callable[[Vector], tuple[float, Vector]]

# The share of the gain that the slope promises which a step must deliver.
SUFFICIENT_DECREASE = 1e-4
LONGEST_LOG_STEP = 6.0
HALVINGS = 50
QUASI_NEWTON_STEPS = 15


def newton_step(hessian: Any, gradient: Vector, logarithmic: Any) -> Vector:
    """Newton's step, with negative curvature turned positive and flat directions left out. Free of units."""
    if not np.isfinite(hessian).all():
        return -gradient / max(np.abs(gradient).max(), 1.0)
    diagonal = np.abs(hessian.diagonal())
    scale = 1 / np.sqrt(np.where(diagonal > 1e-290, diagonal, 1.0))
    spectrum, basis = np.linalg.eigh(hessian * scale * scale[:, None])
    spectrum, slopes = np.abs(spectrum), basis.T @ (gradient * scale)
    # Along a flat direction a slope is either rounding, or real and then followed with a cautious curvature.
    flat = spectrum < 1e-13 * max(spectrum.max(), 1.0)
    real = np.abs(slopes) > 1e-6 * np.abs(slopes).max()
    step: Vector = -scale * (basis @ np.where(flat, slopes * real, slopes / np.where(flat, 1.0, spectrum)))
    capped = np.where(logarithmic, step.clip(-LONGEST_LOG_STEP, LONGEST_LOG_STEP), step)
    if capped @ gradient < 0:
        return capped
    return step / max(np.abs(step[logarithmic]).max(initial=0) / LONGEST_LOG_STEP, 1.0)


def backtrack(evaluate: Evaluate, y: Vector, step: Vector, noise: float) -> Vector | None:
    """The first of ever shorter steps that decreases the bound sufficiently."""
    value, gradient = evaluate(y)
    slope = float(gradient @ step)
    for _ in range(HALVINGS):
        if not slope < 0:
            return None
        reached, there = evaluate(y + step)
        # Where the values differ by rounding alone, the slopes tell whether the step overshot.
        if reached <= value + SUFFICIENT_DECREASE * slope or (reached <= value + noise and there @ step < -slope):
            return y + step if np.isfinite(there).all() else None
        shorter = 0.5 if reached - value < -10 * slope else 0.1
        step, slope = step * shorter, slope * shorter
    return None


def quasi_newton(evaluate: Evaluate, y: Vector, chosen: Any) -> Vector | None:
    """A few L-BFGS iterations in the chosen coordinates, for blocks too large for a Hessian."""
    start = evaluate(y)[0]

    def moved(part: Vector) -> Vector:
        point = y.copy()
        point[chosen] = part
        return point

    def function(part: Vector) -> tuple[float, Vector]:
        value, gradient = evaluate(moved(part))
        if np.isfinite(value) and np.isfinite(gradient).all():
            return value - start, gradient[chosen]
        # SciPy's line search needs a number to back away from.
        return abs(start) + 1, np.zeros_like(part)

    options = {"maxiter": QUASI_NEWTON_STEPS, "ftol": 0, "gtol": 0}
    result = scipy.optimize.minimize(function, y[chosen], jac=True, method="L-BFGS-B", options=options)
    return moved(result.x) if result.fun < 0 else None
