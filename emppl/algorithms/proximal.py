"""Proximal EM: the M-step minimizes the bound plus a non-smooth penalty, which it meets only through its prox."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np

from emppl.algorithms.differences import measure_scales
from emppl.algorithms.method import Method, State, require
from emppl.algorithms.penalties import L1, Penalty
from emppl.algorithms.problem import Problem, has_capability
from emppl.errors import ModelError
from emppl.protocol import Blocked, Bound, Kinked, Surrogate, Vector

_INNER_STEPS, _HALVINGS = 200, 60
#: The inner descent ends when its step, in the bound's metric, has shrunk by this factor.
_INNER_TOL = 1e-3
#: The share of a full step at which a gradient mapping stands for the least subgradient.
_SHORT = 1e-3


@dataclass(frozen=True)
class Proximal(Method[State]):
    """``x ← argmin g + h``, by accelerated proximal gradient steps on the bound, so that zeros are exact.

    The penalty ``h`` holds the model's own terms ``c |x|``, such as Laplace priors about 0, and those given here.

    Args:
        penalties: For names of real-valued parameters, a `Penalty` such as ``L1(10.0)`` to add to the objective.
    """

    penalties: Mapping[str, Penalty] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.penalties, Mapping) or not all(isinstance(p, Penalty) for p in self.penalties.values()):
            raise ValueError("Proximal: penalties must map names to penalties, as in {'slope': emppl.L1(10.0)}.")

    def prepare(self, surrogate: Surrogate) -> Surrogate:
        require(self, surrogate, Blocked, "finds penalized parameters by name")
        return _Penalized(surrogate, self.penalties)

    def init(self, problem: Problem, bound: Bound) -> State:
        return State(bound)

    def step(self, problem: Problem, state: State) -> State:
        return State(problem.at(state.bound.minimize()))


class _Penalized:
    """A surrogate with penalties added. In all else it is the surrogate."""

    def __init__(self, surrogate: Surrogate, penalties: Mapping[str, Penalty]) -> None:
        self.plain, blocks = surrogate, cast(Blocked, surrogate).blocks
        self.problem = Problem(surrogate, sum(len(cells) for _, cells in blocks))
        self.terms: list[tuple[Any, Penalty]] = []
        for name, penalty in penalties.items():
            own = [cells for other, cells in blocks if other == name]
            if not own:
                names = ", ".join(map(repr, dict(blocks)))
                raise ModelError(f"Proximal: {name!r} is no free parameter. Those are: {names}.")
            if not getattr(surrogate, "is_unconstrained", lambda name: True)(name):
                raise ModelError(f"Proximal: {name!r} is constrained. Penalize a real-valued parameter instead.")
            self.terms.append((np.concatenate(own), penalty))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def at(self, x: Vector) -> "_PenalizedBound":
        return _PenalizedBound(self, self.plain.at(x))


class _Smooth:
    """A bound less the model's own kinks."""

    def __init__(self, bound: Bound, kinks: Vector) -> None:
        self._bound, self._kinks, self.x = bound, kinks, bound.x
        self.objective, self.gradient = self.evaluate(bound.x)

    def evaluate(self, y: Vector) -> tuple[float, Vector]:
        # At a kink itself a gradient is a matter of convention, so it is taken a hair to the right.
        y = np.where((y == 0) & (self._kinks > 0), 1e-150, y)
        value, gradient = self._bound.evaluate(y)
        return value - float(self._kinks @ np.abs(y)), gradient - self._kinks * np.sign(y)


class _PenalizedBound:
    """The bound of ``f + h``. Its gradient is the least subgradient, which vanishes at an optimum."""

    def __init__(self, owner: _Penalized, bound: Bound) -> None:
        self._owner, self._bound, self.x = owner, bound, bound.x
        kinks = np.zeros_like(bound.x)
        if has_capability(owner.plain, Kinked) and np.isfinite(bound.objective):
            kinks = cast(Kinked, owner.plain).kinks(bound)
        self._terms = [(np.flatnonzero(kinks), L1(kinks[kinks > 0])), *owner.terms]
        self._smooth = _Smooth(bound, kinks)
        self.objective = self._smooth.objective + self._penalty(self.x)
        self.gradient = self._subgradient(self.x, self._smooth.gradient)

    def __getattr__(self, name: str) -> Any:
        # The plain bound's inner iterates would ignore the penalty.
        if name in ("propose", "iterates"):
            raise AttributeError(name)
        return getattr(self._bound, name)

    def evaluate(self, y: Vector) -> tuple[float, Vector]:
        value, gradient = self._smooth.evaluate(y)
        return value + self._penalty(y), self._subgradient(y, gradient)

    def minimize(self) -> Vector:
        return self._minimizer

    @cached_property
    def _minimizer(self) -> Vector:
        surrogate, penalized = cast(Blocked, self._owner.plain), np.zeros(len(self.x), bool)
        for cells, _ in self._terms:
            penalized[cells] = True
        # Coefficients move together, since they are correlated. Weights and spreads keep their own updates.
        apart = [
            number
            for number, (_, cells) in enumerate(surrogate.blocks)
            if not penalized.any() or (self._owner.problem.logarithmic[cells].any() and not penalized[cells].any())
        ]
        moving = np.ones(len(self.x), bool)
        for number in apart:
            moving[surrogate.blocks[number][1]] = False
        y = self._descend(moving) if moving.any() else self.x
        for number in apart:
            y = surrogate.minimize_block(self._bound, y, number)
        return y

    @cached_property
    def _steps(self) -> Vector:
        """About the inverse of the bound's curvature in each coordinate."""
        information = measure_scales(self._owner.problem, cast(Bound, self._smooth)).information
        steps = 1 / np.where(information > 0, information, 1.0)
        for cells, penalty in self._terms:
            if not getattr(penalty, "separable", False):
                steps[cells] = steps[cells].min()
        return steps

    def _penalty(self, y: Vector) -> float:
        return sum(penalty.value(y[cells]) for cells, penalty in self._terms)

    def _prox(self, y: Vector, steps: Vector) -> Vector:
        y = y.copy()
        for cells, penalty in self._terms:
            y[cells] = penalty.prox(y[cells], steps[cells] if getattr(penalty, "separable", False) else steps[cells[0]])
        return y

    def _subgradient(self, y: Vector, gradient: Vector) -> Vector:
        if not np.isfinite(gradient).all():
            return gradient
        steps = _SHORT * self._steps
        ahead = y - steps * gradient
        landed = self._prox(ahead, steps)
        return np.where((landed == y) & (ahead != y), 0.0, gradient + (ahead - landed) / steps)

    def _descend(self, moving: Any) -> Vector:
        """FISTA (Beck and Teboulle, 2009) in a diagonal metric, restarted whenever its momentum points uphill."""
        steps, noise = self._steps, 1e-4 * self._owner.problem.noise(self)
        x = y = self.x
        value, gradient = self._smooth.objective, self._smooth.gradient
        lowest, run, first = self.objective, 0, 0.0
        for _ in range(_INNER_STEPS):
            for _ in range(_HALVINGS):
                z = self._prox(y - steps * gradient * moving, steps)
                reached, slope = self._smooth.evaluate(z)
                length = float((z - y) ** 2 @ (1 / steps))
                # Gradients tell the curvature even where values are lost in rounding.
                if (slope - gradient) @ (z - y) <= length and reached <= value + gradient @ (z - y) + length + noise:
                    break
                steps = steps / 2
            else:
                return x
            total, previous = reached + self._penalty(z), x
            if total <= lowest + noise:
                x, lowest = z, min(total, lowest)
            first = first or length
            if length <= _INNER_TOL**2 * first:
                break
            run = run + 1 if x is z and ((z - y) / steps) @ (z - previous) > 0 else 0
            y = x + run / (run + 3) * (x - previous)
            value, gradient = self._smooth.evaluate(y)
        return x
