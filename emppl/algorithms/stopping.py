"""The stopping rule: stop when the gain still to come, not the last gain, is small."""

from collections import deque

from emppl.algorithms.problem import Problem, em_step
from emppl.protocol import Bound

#: The default gain still to come, per unit of total weight.
DEFAULT_TOL = 1e-12
#: A slow direction can hide behind a fast one, so at least this many EM steps' gain is assumed to remain.
_HIDDEN_STEPS = 100
#: Gains that do not shrink are assumed to last this many steps.
_LONGEST_TAIL = 1e6
#: Steps over which to detect a standstill; even, because rounding can flip a coordinate to and fro.
_STANDSTILL_STEPS = 4


class StoppingRule:
    """Follows the gains of one uninterrupted run of steps."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self._problem = problem
        self._tol = tol
        self._gains: deque[float] = deque(maxlen=_STANDSTILL_STEPS)
        self.remaining = float("inf")

    def observe(self, gain: float, remaining: float | None) -> None:
        """Take in a step's gain, and the method's own estimate of what remains if it has one."""
        if remaining is not None:
            self.remaining = remaining
        elif gain <= 0:
            self.remaining = 0.0
        elif self._gains:
            # Aitken: gains that shrink by a constant ratio r add up to gain * r / (1 - r).
            self.remaining = gain * gain / max(self._gains[-1] - gain, gain / _LONGEST_TAIL)
        self._gains.append(gain)

    def is_met(self, bound: Bound) -> bool:
        """Whether the run has arrived, to the tolerance or as nearly as rounding allows."""
        threshold = self._tol * self._problem.weight(bound)
        standstill = len(self._gains) == _STANDSTILL_STEPS and sum(self._gains) * _LONGEST_TAIL <= threshold
        if not (standstill or self.remaining <= threshold):
            return False
        # The bound's own promise does not depend on the method, so a method that crawls cannot pass for converged.
        return _promise(bound) <= max(threshold / _HIDDEN_STEPS, self._problem.noise(bound) if standstill else 0.0)

    def promises(self, bound: Bound) -> bool:
        """Whether the bound expects a gain that rounding could not hide."""
        return _promise(bound) > self._problem.noise(bound)


def _promise(bound: Bound) -> float:
    return -0.5 * float(bound.gradient @ em_step(bound))
