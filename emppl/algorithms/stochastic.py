"""EM on minibatches: online EM (Cappé and Moulines, 2009) and its variance-reduced form (Chen et al., 2018)."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emppl.algorithms.accelerated import Accelerated, AcceleratedState
from emppl.algorithms.method import Randomized, State, statistics_of
from emppl.algorithms.problem import Problem, collapse_of, em_step
from emppl.arguments import check_count
from emppl.protocol import Bound, Statistics, Surrogate, Vector

#: By default a minibatch is this share of the rows, within these limits.
_SHARE, _SMALLEST, _LARGEST = 0.01, 32, 8192
#: Steps over which the online rate stays near its first value. Slow models need many long steps.
_DELAY = 100
_EXACT = Accelerated()

Minibatch = Callable[[Vector], Any]
#: A point, and the running statistics of which it is the M-step.
Iterate = tuple[Vector, Any]


@dataclass(frozen=True, slots=True)
class EpochState(State):
    """The best bound so far, and how the next epoch begins."""

    statistics: Statistics
    #: Where the last epoch ended, for a method that goes on from there.
    running: Iterate | None = None
    epochs: int = 0
    #: Epochs that gained less than an EM step would have.
    failures: int = 0
    #: The state of accelerated EM, once it has taken over.
    exact: AcceleratedState | None = None


@dataclass(frozen=True)
class _Epochs(Randomized[EpochState]):
    """An iteration is one pass's worth of minibatches, and then a full pass to judge where they led.

    That is the M-step for the average of the running statistics over the second half, which removes most of the noise.
    """

    batch_size: int | None = None
    rate: float = 0.5
    finish: bool = True

    #: E-steps on each minibatch, and the failed epochs after which accelerated EM takes over.
    _evaluations: ClassVar[int]
    _patience: ClassVar[int]

    def __post_init__(self) -> None:
        name = type(self).__name__
        if self.batch_size is not None:
            check_count(f"{name}: batch_size", self.batch_size, 1)
        if not 0 < self.rate <= 1:
            raise ValueError(f"{name}: rate must be above 0 and at most 1, not {self.rate!r}.")

    def prepare(self, surrogate: Surrogate) -> Surrogate:
        self._schedule(statistics_of(self, surrogate))
        return surrogate

    def init(self, problem: Problem, bound: Bound) -> EpochState:
        return EpochState(bound, statistics_of(self, problem.surrogate))

    def step(self, problem: Problem, state: EpochState) -> EpochState:
        if self.finish and state.failures >= self._patience:
            return self._exactly(state, _EXACT.step(problem, state.exact or _EXACT.init(problem, state.bound)))
        bound, statistics, rng = state.bound, state.statistics, self.generator(state.epochs)
        size, steps = self._schedule(statistics)
        minibatches = (statistics.minibatch(size, rng) for _ in range(steps))
        average = running = None
        for count, running in enumerate(self._iterates(state, minibatches, state.epochs * steps), 1 - steps // 2):
            latest = running[1]
            average = statistics.blend((1 - 1 / count, average), (1 / count, latest)) if count > 1 else latest
        assert running is not None
        trial = problem.at(statistics.maximize(average, running[0]))
        gain = -np.inf if collapse_of(trial) else problem.gain(bound, trial)
        failed = gain <= -0.5 * float(bound.gradient @ em_step(bound))
        best, running = trial if gain > 0 else bound, running if gain > -np.inf else None
        return EpochState(best, statistics, running, state.epochs + 1, state.failures + failed)

    def remaining(self, state: EpochState) -> float | None:
        if state.exact:
            return _EXACT.remaining(state.exact)
        # An epoch that is rejected gains nothing, which does not mean that nothing is left.
        return np.inf if self.finish and state.failures else None

    def escape(self, problem: Problem, state: EpochState) -> EpochState | None:
        jump = None if state.exact is None else _EXACT.escape(problem, state.exact)
        return None if jump is None else self._exactly(state, jump)

    @staticmethod
    def _exactly(state: EpochState, exact: AcceleratedState) -> EpochState:
        return replace(state, bound=exact.bound, exact=exact)

    def _schedule(self, statistics: Statistics) -> tuple[int, int]:
        """The rows in a minibatch, and the minibatches in an epoch."""
        size = self.batch_size or int(np.clip(_SHARE * statistics.n_rows, _SMALLEST, _LARGEST))
        return size, max(statistics.n_rows // (size * self._evaluations), 1)

    @abstractmethod
    def _iterates(self, state: EpochState, minibatches: Iterable[Minibatch], done: int) -> Iterator[Iterate]:
        """The result of each step of an epoch, after `done` steps in earlier ones."""


@dataclass(frozen=True)
class Stochastic(_Epochs):
    """``s ← (1 - γ) s + γ s_B(x)`` for each random minibatch ``B``, then the M-step for ``s``.

    The rate at step ``t`` is ``γ = rate (1 + t / 100) ** -decay``.

    Args:
        batch_size: Rows in a minibatch. By default a hundredth of them, from 32 to 8192.
        rate: The first rate.
        finish: Whether accelerated EM takes over once an epoch gains less than an EM step would. Without it the noise
            dies away too slowly to meet the default ``tol``.
        decay: Above 0.5 and at most 1.
        seed: Of the minibatches; by default the fit's own.
    """

    decay: float = 0.6

    _evaluations = _patience = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.5 < self.decay <= 1:
            raise ValueError(f"Stochastic: decay must be above 0.5 and at most 1, not {self.decay!r}.")

    def _iterates(self, state: EpochState, minibatches: Iterable[Minibatch], done: int) -> Iterator[Iterate]:
        statistics = state.statistics
        x, running = state.running or (state.bound.x, statistics.of(state.bound))
        for number, minibatch in enumerate(minibatches, done):
            rate = self.rate * (1 + number / _DELAY) ** -self.decay
            running = statistics.blend((1 - rate, running), (rate, minibatch(x)))
            x = statistics.maximize(running, x)
            yield x, running


@dataclass(frozen=True)
class VarianceReduced(_Epochs):
    """``s ← (1 - ρ) s + ρ (s_B(x) - s_B(x₀) + s(x₀))``, where ``x₀`` is the point of the last full pass.

    The noise shrinks with ``x - x₀``, so a constant rate ``ρ`` converges to the exact optimum.

    Args:
        batch_size: Rows in a minibatch. By default a hundredth of them, from 32 to 8192.
        rate: ``ρ``. It is halved after an epoch that gains less than an EM step would.
        finish: Whether accelerated EM takes over after three such epochs.
        seed: Of the minibatches; by default the fit's own.
    """

    _evaluations, _patience = 2, 3

    def _iterates(self, state: EpochState, minibatches: Iterable[Minibatch], done: int) -> Iterator[Iterate]:
        statistics, rate = state.statistics, self.rate * 0.5**state.failures
        x = snapshot = state.bound.x
        running = full = statistics.of(state.bound)
        for minibatch in minibatches:
            running = statistics.blend(
                (1 - rate, running), (rate, full), (rate, minibatch(x)), (-rate, minibatch(snapshot))
            )
            x = statistics.maximize(running, x)
            yield x, running
