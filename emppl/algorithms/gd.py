"""Projected gradient descent, the baseline of Zhang, Poupart and Trimponias (2019)."""

from dataclasses import dataclass
from typing import cast

from emppl.algorithms.method import State, Stepped, require
from emppl.algorithms.problem import Problem
from emppl.protocol import Bound, Projectable, Surrogate, Vector

_HALVINGS = 100


@dataclass(frozen=True, slots=True)
class GDState(State):
    """The bound, its constrained parameters, and the step size to try next."""

    theta: Vector
    step_size: float


class GD(Stepped[GDState]):
    """``θ ← project(θ - step ∇f(θ) / total weight)``, in the constrained parameters.

    Args:
        step: A fixed step size, which may overshoot. By default each step starts at twice the last and is halved until
            it gains enough, so that the objective never rises.
    """

    @property
    def monotone(self) -> bool:
        return self.step_size is None

    def prepare(self, surrogate: Surrogate) -> Surrogate:
        require(self, surrogate, Projectable, "must project onto the constrained parameters")
        return surrogate

    def init(self, problem: Problem, bound: Bound) -> GDState:
        return GDState(bound, cast(Projectable, problem.surrogate).constrain(bound.x), self.step_size or 1.0)

    def step(self, problem: Problem, state: GDState) -> GDState:
        chart = cast(Projectable, problem.surrogate)
        weight = problem.total_weight or 1.0
        gradient = chart.constrained_gradient(state.bound) / weight
        size = state.step_size
        for _ in range(_HALVINGS):
            theta = chart.project(state.theta - size * gradient)
            trial = problem.at(chart.unconstrain(theta))
            if self.step_size is not None:
                return GDState(trial, theta, size)
            moved = float((theta - state.theta) @ (theta - state.theta))
            if moved == 0:
                break
            # Half of what the descent lemma gives when the step size is 1/L.
            if problem.gain(state.bound, trial) >= weight * moved / (4 * size):
                return GDState(trial, theta, 2 * size)
            size /= 2
        return state
