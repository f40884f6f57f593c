"""Coordinate-wise EM: one block of parameters at a time, with an E-step after each."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from emppl.algorithms.method import Randomized, State, require
from emppl.algorithms.problem import Problem, collapse_of, is_finite
from emppl.protocol import Blocked, Bound, Surrogate


@dataclass(frozen=True, slots=True)
class CoordinateState(State):
    """The bound, and the sweeps that led to it."""

    sweeps: int = 0


@dataclass(frozen=True)
class Coordinate(Randomized[CoordinateState]):
    """An iteration sweeps over the blocks. Each moves to the minimizer of a fresh bound, with the others held.

    Args:
        order: ``"cyclic"`` for the order in which the model declares them, or ``"random"`` for a new one each sweep.
        seed: Of the random order; by default the fit's own.
    """

    order: Literal["cyclic", "random"] = "cyclic"

    def __post_init__(self) -> None:
        if self.order not in ("cyclic", "random"):
            raise ValueError(f"Coordinate: order must be 'cyclic' or 'random', not {self.order!r}.")

    def prepare(self, surrogate: Surrogate) -> Surrogate:
        require(self, surrogate, Blocked, "minimizes over one block of coordinates at a time")
        return surrogate

    def init(self, problem: Problem, bound: Bound) -> CoordinateState:
        return CoordinateState(bound)

    def step(self, problem: Problem, state: CoordinateState) -> CoordinateState:
        surrogate, bound = cast(Blocked, problem.surrogate), state.bound
        order = np.arange(len(surrogate.blocks))
        for block in self.generator(state.sweeps).permutation(order) if self.order == "random" else order:
            y = surrogate.minimize_block(bound, bound.x, int(block))
            bound = bound if np.array_equal(y, bound.x) else problem.at(y)
            if not is_finite(bound) or collapse_of(bound):
                break
        return CoordinateState(bound, state.sweeps + 1)
