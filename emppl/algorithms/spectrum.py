"""The curvature of ``f`` relative to that of ``g``: the eigenproblem ``H v = λ G v``.

At a fixed point of EM, ``1 - λ`` is the fraction of missing information along ``v``, and EM's rate there. It is free
of units. Small problems are measured in every direction, large ones in a Krylov space; both end in Rayleigh-Ritz.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emppl.algorithms.differences import (
    CURVED,
    STEP,
    Scales,
    coordinate_steps,
    measure_scales,
    representable,
    surrogate_product,
)
from emppl.algorithms.problem import Mask, Matrix, Problem, em_step
from emppl.protocol import Bound, Vector

#: The most free coordinates that are measured one by one, unless asked.
DENSE_LIMIT = 100
KRYLOV_SIZE = 30
#: Relative curvature below which a direction counts as flat however exact the measurement.
FLAT = 1e-5
#: Eigenvalues of ``G`` scaled to a unit diagonal: below the first, coordinate steps resolve them poorly; below the
#: second, they are null.
_WEAK, _NULL = 1e-3, 1e-11
#: About the chance that a Krylov space which ends early has missed a flat or downward direction.
_UNSEEN = 1e-6


@dataclass(frozen=True)
class Curvature:
    """Eigenpairs of ``H v = λ G v``, without shift directions and coordinates on a boundary.

    Attributes:
        values: The eigenvalues, ascending, shape (m,). From a Krylov space they are upper bounds.
        directions: The eigenvectors as rows, shape (m, P), with ``v @ G @ v = weight``.
        null_directions: Rows along which ``g`` itself is flat, so that the ratio is undefined.
        flat_directions: Rows along which ``f`` is flat to second order.
        curved_directions: Rows along which ``f`` curves upward, each of one natural length.
        root: The same directions, each scaled to ``v @ H @ v = 1``.
        resolution: Eigenvalues nearer 0 than this cannot be told from it.
        scales: Each coordinate's natural length, shape (P,).
        boundary: The coordinates on a boundary, shape (P,).
        weight: The total weight, or the size of the objective if the surrogate has none.
        dense: Whether every direction was measured. Only then are `flat` and the matrices complete.
    """

    values: Vector
    directions: Matrix
    null_directions: Matrix
    flat_directions: Matrix
    curved_directions: Matrix
    root: Matrix
    resolution: float
    scales: Vector
    boundary: Mask
    weight: float
    dense: bool
    _metric_images: Matrix

    @property
    def smallest(self) -> float:
        """The least eigenvalue: 0 at most if ``g`` has a null direction, and 1 if nothing is free to move."""
        least = float(self.values[0]) if len(self.values) else 1.0
        return min(least, 0.0) if len(self.null_directions) else least

    @property
    def downward_directions(self) -> Matrix:
        """Rows along which ``f`` curves downward, the steepest first."""
        return np.asarray(self.directions[self.values < -self.resolution])

    @property
    def flat(self) -> Mask:
        """The coordinates that some flat direction moves: those that are not identified."""
        moves = np.abs(self.flat_directions) / self.scales
        moved: Mask = (moves > 1e-2 * moves.max(axis=1, keepdims=True, initial=0.0)).any(axis=0)
        return moved

    def secants(self, count: int) -> Matrix:
        """For the softest directions, softest last: a move, and how it changes the gradient and the EM step."""
        values = self.values[:count, None]
        changes = self.directions[:count], values * self._metric_images[:count], -values * self.directions[:count]
        return np.stack(changes, axis=1)[::-1]

    def hessian(self) -> Matrix:
        """``H``, shape (P, P), on the directions measured."""
        dual = np.linalg.solve(self._metric_images @ self.directions.T, self._metric_images)
        return np.asarray(self.weight * (dual.T * self.values) @ dual, np.float64)

    def surrogate_hessian(self) -> Matrix:
        """``G``, shape (P, P), on the directions measured."""
        images = self._metric_images
        return np.asarray(images.T @ np.linalg.solve(images @ self.directions.T, images), np.float64)

    def covariance(self) -> Matrix:
        """The inverse of ``H`` on the directions of positive curvature, shape (P, P).

        Boundary coordinates and the largest coordinate of each shift group are held fixed: their rows are 0.
        """
        return self.root.T @ self.root


class _Products(NamedTuple):
    """Short steps as rows, and their images under ``H`` and under the metric."""

    steps: Matrix
    hessian: Matrix
    metric: Matrix


def measure_spectrum(
    problem: Problem, bound: Bound, *, dense: bool | None = None, relative: bool = True, along: Matrix | None = None
) -> Curvature:
    """The curvature as differences show it. The arguments are those of `measure_curvature`."""
    with np.errstate(all="ignore"):
        scales = measure_scales(problem, bound)
        free = ~scales.boundary
        free[problem.anchors(bound.x)] = False
        ignored = free & (scales.information == 0)
        free = free & ~ignored if relative else scales.information > 0
        if dense is None:
            dense = along is None and int(free.sum()) <= DENSE_LIMIT
        request = bound.x.tobytes(), dense, relative, along is None
        if problem.spectrum is not None and problem.spectrum[0] == request:
            return problem.spectrum[1]
        null = _rows_of_diagonal(scales.lengths, np.flatnonzero(ignored)[: None if dense else KRYLOV_SIZE])
        boundary = scales.boundary
        if dense:
            steps, metric, weak_null = _spanning_steps(bound, scales, free, relative)
            null = np.concatenate((null, weak_null))
            products, dropped = _products(problem, bound, steps, metric, relative)
            boundary = boundary | dropped
        elif along is not None:
            products = _products(problem, bound, *_steps_along(bound, scales, along * ~boundary), relative)[0]
        else:
            products = _krylov_products(problem, bound, scales, free, relative)
        values, coefficients, error = _rayleigh_ritz(products)
        weight = problem.weight(bound) if relative else 1.0
        coefficients = coefficients * np.sqrt(weight)
        directions = coefficients @ products.steps
        # Off the stationary point, a flat but bent valley shows a curvature of the order of the gradient.
        slope = float(np.linalg.norm(directions @ bound.gradient)) / weight
    resolution = FLAT + 3 * error + 10 * slope if relative else error
    curved = values > resolution
    curvature = Curvature(
        values=values,
        directions=directions,
        null_directions=null,
        flat_directions=np.concatenate((directions[np.abs(values) <= resolution], null)),
        curved_directions=directions[curved],
        root=directions[curved] / np.sqrt(weight * values[curved])[:, None],
        resolution=resolution,
        scales=scales.lengths,
        boundary=boundary,
        weight=weight,
        dense=dense,
        _metric_images=coefficients @ products.metric,
    )
    problem.spectrum = request, curvature
    return curvature


def _steps_along(bound: Bound, scales: Scales, directions: Matrix) -> tuple[Matrix, Matrix]:
    """A difference step along each direction, and its image under ``G``."""
    longest = np.abs(directions / coordinate_steps(bound.x, scales.lengths)).max(axis=1, keepdims=True, initial=0.0)
    steps = representable(bound.x, (directions / longest)[longest[:, 0] > 0])
    return steps, np.reshape([surrogate_product(bound, step) for step in steps], steps.shape)


def _rows_of_diagonal(diagonal: Vector, index: np.ndarray) -> Matrix:
    rows = np.zeros((len(index), len(diagonal)))
    rows[np.arange(len(index)), index] = diagonal[index]
    return rows


def _spanning_steps(bound: Bound, scales: Scales, free: Mask, relative: bool) -> tuple[Matrix, Matrix, Matrix]:
    """Steps that span the free coordinates, their images under the metric, and the null directions of ``g``."""
    x = bound.x
    lengths = representable(x, coordinate_steps(x, scales.lengths))
    steps = _rows_of_diagonal(lengths, np.flatnonzero(free))
    if not relative or not len(steps):
        return steps, steps, steps[:0]
    images = np.array([surrogate_product(bound, step) for step in steps])
    reduced = np.nan_to_num(steps @ images.T, posinf=0.0, neginf=0.0)
    sizes = np.sqrt(np.maximum(np.abs(reduced.diagonal()), _WEAK * (scales.information * lengths**2)[free]))
    values, vectors = np.linalg.eigh(_symmetrized(reduced / np.outer(sizes, sizes), sizes))
    if np.abs(values).min() > _WEAK:
        return steps, images, steps[:0]

    # Strongly correlated coordinates: step along G's own axes instead, each at the length that suits it.
    kept, null = [], []
    for value, axis in zip(np.abs(values), (vectors.T / sizes) @ steps, strict=True):
        axis *= min(float(sizes.max()), 1 / np.abs(axis / lengths).max())
        measured = _stretch(bound, axis, float(value), float(np.sum((axis[free] / lengths[free] * sizes) ** 2)))
        if measured is None:
            null.append(axis / STEP)
        else:
            kept.append(measured)
    steps, images = np.reshape(kept, (-1, 2, len(x))).transpose(1, 0, 2)
    return steps, images, np.reshape(null, (-1, len(x)))


def _stretch(bound: Bound, axis: Vector, value: float, target: float) -> tuple[Vector, Vector] | None:
    """Lengthen ``axis`` until ``step @ G @ step`` is ``target``; None if ``g`` is not quadratic along it."""
    value = max(value, 100 * _NULL)
    for _ in range(3):
        step = representable(bound.x, axis / np.sqrt(value))
        image = surrogate_product(bound, step)
        ratio = abs(float(step @ image)) / target
        if 0.5 < ratio < 2:
            return step, image
        value *= ratio
        if not _NULL < value < np.inf:
            break
    return None


def _products(problem: Problem, bound: Bound, steps: Matrix, metric: Matrix, relative: bool) -> tuple[_Products, Mask]:
    """``H`` times each step, and the coordinates that this shows to be on a boundary after all."""
    ahead = np.array([problem.at(bound.x + step).gradient for step in steps]).reshape(steps.shape)
    behind = np.array([problem.at(bound.x - step).gradient for step in steps]).reshape(steps.shape)
    images = 0.5 * (ahead - behind)
    usable = np.isfinite(images).all(axis=1) & np.isfinite(metric).all(axis=1)
    if relative:
        size = np.abs(steps @ metric.T).max(axis=1, initial=0.0)
        # A coordinate with next to no information, such as a dead component's mean, was given too long a step.
        usable &= np.abs(np.sum(steps * (ahead + behind - 2 * bound.gradient), axis=1)) < 2 * CURVED * size
    dropped = steps[~usable] != 0
    return _Products(steps[usable], images[usable], metric[usable]), dropped[dropped.sum(axis=1) == 1].any(axis=0)


def _krylov_products(problem: Problem, bound: Bound, scales: Scales, free: Mask, relative: bool) -> _Products:
    """Arnoldi's method on ``G⁻¹H``, which is minus the Jacobian of the EM step and so comes with each pass."""
    x, anchors = bound.x, problem.anchors(bound.x)
    lengths = coordinate_steps(x, scales.lengths)
    steps, images, metric = np.zeros((3, min(KRYLOV_SIZE, int(free.sum())), len(x)))
    sizes = np.zeros(len(steps))
    direction = np.random.default_rng(0).standard_normal(len(x))
    if relative:
        direction /= np.sqrt(scales.information)
    # By Lanczos's recurrence, `hidden` bounds the start's share of any eigenvector without positive curvature.
    count, hidden, pivot = 0, 1.0, np.inf
    while count < len(steps):
        direction = np.where(free, direction, 0.0)
        for _ in range(2):  # once is not enough when little of the direction is new
            direction -= (metric[:count] @ direction / sizes[:count]) @ steps[:count]
        longest = np.abs(direction / lengths).max()
        if not 0 < longest < np.inf:
            break
        step = representable(x, direction / longest)
        metric[count] = surrogate_product(bound, step) if relative else step
        sizes[count] = step @ metric[count]
        coupling = longest / 2 * np.sqrt(sizes[count] / sizes[count - 1]) if count else 0.0
        hidden *= coupling / pivot if count else 1.0
        if relative and 0 <= hidden < _UNSEEN / np.sqrt(len(x)):
            break
        ahead, behind = problem.at(x + step), problem.at(x - step)
        steps[count], images[count] = step, 0.5 * (ahead.gradient - behind.gradient)
        pivot = step @ images[count] / sizes[count] - coupling**2 / pivot
        hidden = hidden if pivot > 0 else np.inf
        if not (sizes[count] != 0 and np.isfinite(sizes[count] + images[count].sum())):
            break
        direction = problem.unshifted(em_step(behind) - em_step(ahead), anchors) if relative else images[count]
        count += 1
    return _Products(steps[:count], images[:count], metric[:count])


def _symmetrized(matrix: Matrix, sizes: Vector) -> Matrix:
    """Average each entry with its mirror image, trusting the one that was measured by the larger step."""
    weighted = matrix * sizes**2
    return (weighted + weighted.T) / (sizes[:, None] ** 2 + sizes**2)


def _rayleigh_ritz(products: _Products) -> tuple[Vector, Matrix, float]:
    """The eigenvalues, the eigenvectors as rows of coefficients on the steps, and the error of the least value."""
    steps = products.steps
    if not len(steps):
        return np.zeros(0), np.zeros((0, 0)), 0.0
    metric = steps @ products.metric.T
    diagonal = np.abs(metric.diagonal())
    sizes = np.sqrt(np.where(diagonal > 0, diagonal, np.abs(metric).max(axis=1)))
    scale = np.outer(sizes, sizes)
    spectrum, axes = np.linalg.eigh(_symmetrized(metric / scale, sizes))
    independent = np.abs(spectrum) > _WEAK**2
    # G need not be positive at a saddle of g itself; its absolute value still gives the units.
    whitening = axes[:, independent] / np.sqrt(np.abs(spectrum[independent]))
    measured = steps @ products.hessian.T / scale
    hessian = _symmetrized(measured, sizes)
    values, vectors = np.linalg.eigh(whitening.T @ hessian @ whitening)
    coefficients = (whitening @ vectors).T
    # The true H is symmetric, so what the better of two mirror entries had to give up measures the error.
    discrepancy = np.minimum(np.abs(measured - hessian), np.abs(measured.T - hessian))
    error = float(np.sqrt(coefficients[0] ** 2 @ discrepancy**2 @ coefficients[0] ** 2))
    return values, coefficients / sizes, error
