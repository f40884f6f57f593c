"""Generalized EM: lower the bound by enough to keep EM's rate, without minimizing it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from emppl.algorithms.differences import measure_scales
from emppl.algorithms.method import Method, State, require_positive
from emppl.algorithms.problem import Problem, is_iterative
from emppl.algorithms.secants import Secants
from emppl.errors import FitError
from emppl.protocol import Bound, Iterative, Vector

_INNER_STEPS = 200
_INNER_MEMORY = 10
_HALVINGS = 40
#: Iterations between measurements of the inner descent's preconditioner.
_REFRESH = 10


@dataclass(frozen=True, slots=True)
class GEMState(State):
    """The bound, and the evidence on which the step to it was accepted."""

    iteration: int = 0
    #: ``g(x) - g(y)``, for the step from ``x`` to ``y``.
    decrease: float = 0.0
    #: The bound on ``g(y) - min g``, or its estimate.
    gap: float = 0.0
    first_decrease: float = 0.0
    #: The inverse diagonal of ``g``'s Hessian, for a bound that has no iterates of its own.
    preconditioner: Vector | None = None


@dataclass(frozen=True)
class GEM(Method[GEMState]):
    """Take the first inner iterate ``y`` that meets every condition given, at iteration k = 1, 2, ...

    Args:
        alpha: Sufficient decrease, ``g(y) ≤ g(x) - alpha |∇g(x)|²``. `FitError` if even the minimizer fails it.
        errors: Summable errors, ``g(y) - min g ≤ errors(k)``. With neither condition given, ``errors(k)`` is the
            first iteration's decrease over k², which is free of units.
        mu: A strong-convexity constant of ``g``. With it, ``|∇g(y)|² / 2mu`` bounds the gap ``g(y) - min g``. Without
            it the gap is estimated, by extrapolating the last two inner decreases geometrically.
    """

    alpha: float | None = None
    errors: Callable[[int], float] | None = None
    mu: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "alpha", "mu")
        if self.errors is not None and not callable(self.errors):
            raise ValueError("GEM: errors must be a function of the iteration, such as lambda k: 1 / k**2.")

    def init(self, problem: Problem, bound: Bound) -> GEMState:
        return GEMState(bound)

    def step(self, problem: Problem, state: GEMState) -> GEMState:
        bound, iteration, preconditioner = state.bound, state.iteration + 1, state.preconditioner
        iterates: Iterator[_Point]
        if is_iterative(bound):
            iterates = (_Point(y, *bound.evaluate(y)) for y in cast(Iterative, bound).iterates())
        else:
            if preconditioner is None or iteration % _REFRESH == 0:
                information = measure_scales(problem, bound).information
                preconditioner = np.where(information > 0, 1 / information, 0.0)
            iterates = _descend(problem, bound, preconditioner)

        squared_gradient = float(bound.gradient @ bound.gradient)
        required = (self.alpha or 0.0) * squared_gradient
        point, decrease, last_fall = _Point(bound.x, bound.objective, bound.gradient), 0.0, 0.0
        for following in iterates:
            fall = problem.gain(point, following)
            point, decrease = following, decrease + fall
            gap = self._gap(point, fall, last_fall)
            if decrease >= required and gap <= self._allowed_error(iteration, state.first_decrease or decrease):
                break
            last_fall = fall
        else:
            gap = 0.0 if self.mu is None else self._gap(point, 0.0, 0.0)
            if self.alpha and decrease < required - problem.noise(bound):
                raise FitError(
                    f"GEM: at iteration {iteration}, no point of the surrogate gives sufficient decrease with "
                    f"alpha={self.alpha:g}. Use alpha={decrease / squared_gradient:.3g} or less, or leave it out."
                )
        first_decrease = state.first_decrease or decrease
        return GEMState(problem.at(point.x), iteration, decrease, gap, first_decrease, preconditioner)

    def _gap(self, point: "_Point", fall: float, last_fall: float) -> float:
        if self.mu is not None:
            return float(point.gradient @ point.gradient) / (2 * self.mu)
        return fall * fall / (last_fall - fall) if fall < last_fall else np.inf

    def _allowed_error(self, iteration: int, first_decrease: float) -> float:
        if self.errors is not None:
            return self.errors(iteration)
        return np.inf if self.alpha else first_decrease / iteration**2


@dataclass(frozen=True, slots=True)
class _Point:
    """A point with the value and the gradient of ``g`` there."""

    x: Vector
    objective: float
    gradient: Vector


def _descend(problem: Problem, bound: Bound, preconditioner: Vector) -> Iterator[_Point]:
    """Limited-memory BFGS on ``g``, with backtracking, until rounding stops it."""
    point = _Point(bound.x, bound.objective, bound.gradient)
    secants = Secants.empty(len(point.x))
    for _ in range(_INNER_STEPS):
        step = secants.direction(point.gradient, -preconditioner * point.gradient)
        # g is far from quadratic in a logarithm, and too flat near the boundary to object to a long step.
        step /= max(1.0, np.abs(step * problem.logarithmic).max())
        for _ in range(_HALVINGS):
            y = point.x + step
            slope = float(point.gradient @ (point.x - y))
            if not slope > 0:
                return
            trial = _Point(y, *bound.evaluate(y))
            if problem.gain(point, trial) > 1e-4 * slope:
                break
            step /= 2
        else:
            return
        moved, turned = trial.x - point.x, trial.gradient - point.gradient
        if (curvature := float(moved @ turned)) > 0:
            secants = secants.including(np.array((moved, turned, -preconditioner * turned)), curvature, _INNER_MEMORY)
        point = trial
        yield point
