"""Mirror descent in the geometry of the complete-data exponential family, in which EM takes steps of length 1."""

from dataclasses import dataclass
from typing import Any

from emppl.algorithms.method import State, Stepped, statistics_of
from emppl.algorithms.problem import Problem, collapse_of
from emppl.protocol import Bound, Statistics, Surrogate

#: The factor by which the default step lengthens after each success.
_GROWTH = 1.5


@dataclass(frozen=True, slots=True)
class MirrorState(State):
    """The bound, the mean parameters of its point (None at the start), and the step size to try next."""

    statistics: Statistics
    mean: Any
    step_size: float


class Mirror(Stepped[MirrorState]):
    """``μ ← (1 - step) μ + step s``, for the mean parameters ``μ`` and the E-step's expected statistics ``s``.

    The first iteration is EM's, which gives the start its mean parameters. So is any whose step would not gain.

    Args:
        step: A fixed step size: 1 is EM, less is damped and more is over-relaxed. By default it grows while it gains.
    """

    def prepare(self, surrogate: Surrogate) -> Surrogate:
        statistics_of(self, surrogate)
        return surrogate

    def init(self, problem: Problem, bound: Bound) -> MirrorState:
        return MirrorState(bound, statistics_of(self, problem.surrogate), None, 1.0)

    def step(self, problem: Problem, state: MirrorState) -> MirrorState:
        bound, statistics, size = state.bound, state.statistics, state.step_size
        expected = statistics.of(bound)
        if size != 1:
            mean = statistics.blend((1 - size, state.mean), (size, expected))
            trial = problem.at(statistics.maximize(mean, bound.x))
            if problem.gain(bound, trial) > 0 and collapse_of(trial) is None:
                return MirrorState(trial, statistics, mean, self.step_size or size * _GROWTH)
        return MirrorState(problem.at(bound.minimize()), statistics, expected, self.step_size or _GROWTH)
