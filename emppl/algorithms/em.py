"""Expectation-maximization (Dempster, Laird and Rubin, 1977), and majorize-minimize in general."""

from dataclasses import dataclass

from emppl.algorithms.method import Method, State
from emppl.algorithms.problem import Problem
from emppl.protocol import Bound


@dataclass(frozen=True)
class EM(Method[State]):
    """Move to the minimizer of the bound: ``x ← argmin g``."""

    def init(self, problem: Problem, bound: Bound) -> State:
        return State(bound)

    def step(self, problem: Problem, state: State) -> State:
        return State(problem.at(state.bound.minimize()))
