"""EM's bound at one point: the E-step's statistics, and the M-step on them."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from emppl.families.base import POSSIBLE
from emppl.protocol import Vector
from emppl.surrogate import numerical
from emppl.surrogate.expectation import COLLAPSED, HEADER, LOG_PRIOR, PENALTY, UNBOUNDED, VALUE, Totals
from emppl.surrogate.sweep import Detail, Guide

if TYPE_CHECKING:
    from emppl.surrogate.derived import ModelSurrogate

MOST_ROUNDS = 100
# A numerical M-step ends once a round gains less than this share of what all rounds have gained.
SETTLED = 1e-9


class Pass(NamedTuple):
    """What a pass over all the data gives."""

    log_likelihood: float
    totals: Totals
    details: list[Detail | None]


class Expansion:
    """The negative expected log-posterior from one pass. With row-wise terms it is exact only at the trial point."""

    def __init__(self, surrogate: "ModelSurrogate", totals: Totals) -> None:
        self.surrogate, self.totals = surrogate, totals
        self._latest: tuple[bytes, Vector] | None = None

    def assess(self, y: Vector) -> Vector:
        if self._latest is None or self._latest[0] != y.tobytes():
            self._latest = y.tobytes(), self.surrogate.assess(y, self.totals)
        return self._latest[1]

    def evaluate(self, y: Vector) -> tuple[float, Vector]:
        assessment = self.assess(y)
        return -float(assessment[VALUE]), -assessment[HEADER : HEADER + len(y)]

    def closed(self, y: Vector) -> Vector:
        """``y`` after the closed-form updates."""
        return self.assess(y)[HEADER + len(y) :].copy() if self.surrogate.updates.rules else y


class ModelBound:
    """The bound of a model whose every update has a closed form."""

    def __init__(
        self, surrogate: "ModelSurrogate", x: Vector, guides: list[Guide] | None = None, given: Pass | None = None
    ) -> None:
        self.surrogate, self.x, self._guides = surrogate, x, guides
        log_likelihood, totals, self.details = given or surrogate.sweep(x, x, guides)
        self.local = Expansion(surrogate, totals)
        self._header = self.local.assess(x)
        self._value, self.gradient = self.local.evaluate(x)
        self.log_likelihood = _or_minus_infinity(log_likelihood + self._header[PENALTY])
        self.objective = -_or_minus_infinity(self.log_likelihood + self._header[LOG_PRIOR])

    @cached_property
    def collapse(self) -> str | None:
        """What has collapsed, in words."""
        return self.surrogate.describe_collapse(self.x) if self._header[COLLAPSED] else None

    @property
    def unbounded(self) -> str | None:
        """In words, where a prior's density is unbounded at the best value of its parameter."""
        if not self._header[UNBOUNDED]:
            return None
        name = self.surrogate.space.blocks[int(self._header[UNBOUNDED]) - 1].name
        return (
            f"The posterior density of {name!r} is unbounded at a boundary: its prior has a concentration below 1, "
            "which the data do not outweigh in some entry. Use concentrations of 1 or more, or priors=False"
        )

    def evaluate(self, y: Vector) -> tuple[float, Vector]:
        value, gradient = self.expansion(y).evaluate(y)
        return self.objective + (value - self._value), gradient

    def minimize(self) -> Vector:
        return self.local.closed(self.x)

    def improved(self, rounds: int) -> Vector:
        """The minimizer, or where some rounds of a numerical M-step lead."""
        return self.minimize()

    def expansion(self, y: Vector) -> Expansion:
        """An expansion that is exact at ``y``."""
        return self.local


class NumericalBound(ModelBound):
    """The bound of a model with parameters that are found by Newton's method or L-BFGS, in turn with closed forms."""

    _moved: tuple[bytes, Expansion] | None = None

    def expansion(self, y: Vector) -> Expansion:
        key = y[self.surrogate.rowwise].tobytes()
        if key == self.x[self.surrogate.rowwise].tobytes():
            return self.local
        if self._moved is None or self._moved[0] != key:
            self._moved = key, Expansion(self.surrogate, self.surrogate.sweep(self.x, y, self._guides).totals)
        return self._moved[1]

    def minimize(self) -> Vector:
        return self._minimizer

    def improved(self, rounds: int) -> Vector:
        return [y for _, y in zip(range(rounds), self.iterates(), strict=False)][-1]

    def propose(self) -> Vector:
        return self._proposal

    def iterates(self) -> Iterator[Vector]:
        y, start = self.x, self._value
        for number in range(1 if self.surrogate.updates.quadratic else MOST_ROUNDS):
            before = self._exact(y)[0]
            y, moved = self._round(y, self._exact)
            after = self._exact(y)[0]
            if after < before or number == 0:
                yield y
            if not (moved and before - after > max(SETTLED * (start - after), self._noise)):
                return

    @cached_property
    def _minimizer(self) -> Vector:
        return self.improved(MOST_ROUNDS)

    @cached_property
    def _proposal(self) -> Vector:
        return self._round(self.x, self.local.evaluate if self.surrogate.has_hessian else self._exact)[0]

    @property
    def _noise(self) -> float:
        return 1e-14 * (abs(self._value) + self.surrogate.total_weight)

    def _exact(self, y: Vector) -> tuple[float, Vector]:
        return self.expansion(y).evaluate(y)

    def _round(self, y: Vector, evaluate: numerical.Evaluate) -> tuple[Vector, bool]:
        """Closed forms, one numerical step, and closed forms again; and whether the numerical step moved."""
        surrogate, expansion = self.surrogate, self.expansion(y)
        chosen = surrogate.numerical
        if not surrogate.updates.quadratic:
            y = expansion.closed(y)
        following: Any
        if surrogate.has_hessian:
            step = np.zeros_like(y)
            hessian = surrogate.hessian(y, expansion.totals)
            step[chosen] = numerical.newton_step(
                hessian, expansion.evaluate(y)[1][chosen], surrogate.logarithmic[chosen]
            )
            following = numerical.backtrack(evaluate, y, step, self._noise)
        else:
            following = numerical.quasi_newton(evaluate, y, chosen)
        # Closed forms read exact terms only, which every expansion has right.
        return expansion.closed(y if following is None else following), following is not None


def _or_minus_infinity(value: float) -> float:
    return -np.inf if value < POSSIBLE else float(value)
