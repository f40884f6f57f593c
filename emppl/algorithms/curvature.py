"""The curvature at a point, with coordinates that are on their way to a boundary told from flat directions.

Once a latent's variance has gone to 0, the complete data would pin down that variance and the latent's mean exactly, so
the curvature relative to ``g`` vanishes in both. Yet the variance is on a boundary, and ``f`` curves in the mean.
"""

from dataclasses import replace

import numpy as np

from emppl.algorithms.problem import Matrix, Problem
from emppl.algorithms.spectrum import Curvature, measure_spectrum
from emppl.protocol import Bound, Surrogate, Vector

#: A change of a logarithm that brings it from a boundary to where it counts.
_FAR = 20.0
#: ``step @ H @ step`` for a step that is long enough to rise above rounding: a third of a standard error.
_RISE = 0.1


def measure_curvature(
    surrogate: Surrogate, bound: Bound, *, dense: bool | None = None, relative: bool = True, along: Matrix | None = None
) -> Curvature:
    """Measure the curvature at ``bound.x``, in two passes for each direction.

    Args:
        surrogate: The problem.
        bound: The bound at the point of interest.
        dense: Whether to measure every direction, or a few dozen. By default, every one if there are at most 100.
        relative: If false, the identity takes the place of ``G``, and the eigenvectors have length 1.
        along: Rows that span the only directions to measure.
    """
    problem = Problem.of(surrogate, bound)
    curvature = measure_spectrum(problem, bound, dense=dense, relative=relative, along=along)
    with np.errstate(all="ignore"):
        curvature = _without_vanished(problem, bound, curvature)
    root = curvature.root
    # On its way to a boundary, a logarithm stays a Newton step of order 1 from its optimum while its gain vanishes.
    sliding = (np.abs(root.T @ (root @ bound.gradient)) > 0.2) & (np.linalg.norm(root, axis=0) > 10)
    return replace(curvature, boundary=curvature.boundary | (problem.logarithmic & sliding))


def _without_vanished(problem: Problem, bound: Bound, curvature: Curvature) -> Curvature:
    """Sort the flat directions. This costs no pass unless one of them moves a logarithm."""
    flat = curvature.flat_directions
    vanished = problem.logarithmic & (np.abs(flat / curvature.scales) > 0.1).any(axis=0)
    for position in np.flatnonzero(vanished):
        vanished[position] = _slides(problem, bound, int(position))
    if not vanished.any():
        return curvature
    curvature = replace(curvature, boundary=curvature.boundary | vanished)
    rest = np.linalg.svd(flat[:, vanished])[0].T[vanished.sum() :] @ flat * ~vanished
    root = _conjugate_root(problem, bound, rest, curvature.root) if len(rest) else None
    if root is None:
        # These rows have shrunk with the variance, as its gradient has. At that length they would seem to move nothing.
        shrinkage = np.abs(bound.gradient[vanished]).min() / curvature.weight
        return replace(curvature, flat_directions=rest / np.sqrt(max(shrinkage, 1e-16)))
    return replace(
        curvature,
        flat_directions=flat[:0],
        curved_directions=np.vstack([curvature.curved_directions, root * curvature.weight**0.5]),
        root=np.vstack([curvature.root, root]),
    )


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
