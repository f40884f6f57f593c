"""Directions that only look flat, because a latent's variance has gone to 0.

The complete data would then pin down that variance and the latent's mean exactly, so the curvature relative to ``g``
vanishes in both. Yet the variance is on a boundary, and ``f`` curves in the mean as usual.
"""

from typing import NamedTuple

import numpy as np

from emppl.algorithms.curvature import Curvature
from emppl.algorithms.problem import Mask, Matrix, Problem
from emppl.protocol import Bound, Vector

#: A change of a logarithm that brings it from a boundary to where it counts.
_FAR = 20.0
#: ``step @ H @ step`` for a step that is long enough to rise above rounding: a third of a standard error.
_RISE = 0.1


class Flatness(NamedTuple):
    """What the flat directions turn out to be.

    Attributes:
        vanished: The logarithms that are on their way to a boundary.
        root: Rows along which ``f`` does curve, each one standard error long and conjugate to all that curve.
        flat: Rows along which nothing is identified.
    """

    vanished: Mask
    root: Matrix
    flat: Matrix


def examine_flatness(problem: Problem, bound: Bound, curvature: Curvature) -> Flatness:
    """Sort the flat directions. This costs no pass unless one of them moves a logarithm."""
    flat = curvature.flat_directions
    vanished = problem.logarithmic & (np.abs(flat / curvature.scales) > 0.1).any(axis=0)
    with np.errstate(all="ignore"):
        for position in np.flatnonzero(vanished):
            vanished[position] = _slides(problem, bound, int(position))
        if not vanished.any():
            return Flatness(vanished, flat[:0], flat)
        rest = np.linalg.svd(flat[:, vanished])[0].T[vanished.sum() :] @ flat * ~vanished
        root = _conjugate_root(problem, bound, rest, curvature.root) if len(rest) else None
    if root is not None:
        return Flatness(vanished, root, flat[:0])
    # These rows have shrunk with the variance, as its gradient has. At that length they would seem to move nothing.
    shrinkage = np.abs(bound.gradient[vanished]).min() / curvature.weight
    return Flatness(vanished, flat[:0], rest / np.sqrt(max(shrinkage, 1e-16)))


def _slides(problem: Problem, bound: Bound, position: int) -> bool:
    """Whether ``f`` rises one way along this coordinate, and has nothing left to gain the other way."""
    move = (np.arange(len(bound.x)) == position).astype(float)
    noise = 2 * problem.noise(bound) + abs(bound.gradient[position])

    def rise(length: float) -> float:
        return float(problem.at(bound.x + length * move).objective - bound.objective)

    return any(abs(rise(-sign)) <= noise and rise(sign * _FAR) > 1e3 * noise for sign in (1, -1))


def _conjugate_root(problem: Problem, bound: Bound, directions: Matrix, others: Matrix) -> Matrix | None:
    """Measure ``H`` on these directions with long steps. None unless it is positive beyond what `others` explain."""
    measured = [_long_step(problem, bound, direction) for direction in directions]
    if any(pair is None for pair in measured):
        return None
    steps, images = np.array(measured).transpose(1, 0, 2)
    shared = images @ others.T
    own = steps @ images.T - shared @ shared.T
    values, vectors = np.linalg.eigh((own + own.T) / 2)
    if values[0] <= 1e-3 * _RISE:
        return None
    root: Matrix = (vectors / np.sqrt(values)).T @ (steps - shared @ others)
    # Gradients are noisy here, and can mimic a parabola along a flat direction. The objective cannot.
    rises = [problem.at(bound.x + step).objective - bound.objective for step in _RISE**0.5 * np.vstack([root, -root])]
    return root if np.allclose(rises, _RISE / 2, rtol=0.2) else None


def _long_step(problem: Problem, bound: Bound, step: Vector) -> tuple[Vector, Vector] | None:
    """A step over which ``f`` is a parabola of height `_RISE`, and its image under ``H``."""
    for _ in range(8):
        ahead, behind = (problem.at(bound.x + sign * step).gradient - bound.gradient for sign in (1, -1))
        image = (ahead - behind) / 2
        ratio = float(step @ image) / _RISE
        if 0.5 < ratio < 2:
            return (step, image) if abs(step @ (ahead + behind)) < 0.5 * _RISE else None
        step = step / np.sqrt(max(abs(ratio), 1e-4))
    return None
