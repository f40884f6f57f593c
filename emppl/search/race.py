"""Racing starts and moves against the best optimum so far, on data small enough to pass over thousands of times."""

import itertools
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from emppl.algorithms import Descent, Progress, Status
from emppl.protocol import Vector
from emppl.search.moves import Moves
from emppl.search.spikes import spike_gain
from emppl.search.starts import Starts
from emppl.surrogate import ModelSurrogate

# Runs are compared once the gain to come is below this, and agree within `AGREEMENT`; both per unit of weight.
ROUGH_TOL, AGREEMENT = 1e-8, 5e-7
# A run is judged after each stretch of iterations, and dropped if at its pace it would need this many more to lead.
STRETCH, HORIZON = 5, 60
FEWEST_STARTS, USUAL_STARTS, MOST_STARTS, CONFIRMATIONS = 6, 16, 40, 4
# The fewest starts are enough if all of them agree, typically within this many iterations.
EASY = 12
# Moves end after this many failures in a row: for each state if most starts, or several, found the best optimum, and
# otherwise in all.
BRIEF_PATIENCE, PATIENCE, MOST_FAILURES = 2, 12, 200
# Beyond the fewest starts, a search ends once its passes have handled this many numbers: about half a minute.
BUDGET = 8e9


@dataclass(eq=False)
class Run:
    """A start and what became of it. `handicap` is what spikes add to its likelihood."""

    descent: Descent
    dropped: bool = False
    handicap: float = 0.0
    moves: int = 0

    @property
    def fault(self) -> str | None:
        return self.descent.collapse or self.descent.bound.unbounded  # type: ignore[attr-defined]

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Lower is better: any sound run beats a degenerate one, which beats one without a finite objective."""
        score = self.descent.objective + self.handicap
        return not np.isfinite(score), self.fault is not None, score if np.isfinite(score) else 0.0

    @property
    def fate(self) -> str:
        status = self.descent.status
        if self.fault:
            return "collapsed"
        if self.dropped or self.handicap:
            return "dropped" if self.dropped else "spike"
        return str(Status.CONVERGED if status is Status.RUNNING else status)


class Race:
    """Collects runs. `method`, `tol` and `max_iter` are those of each descent.

    Differences below `resolution` are not worth searching for, as on a subsample.
    """

    def __init__(
        self,
        starts: Starts,
        method: Any,
        tol: float | None,
        max_iter: int | None,
        progress: Progress,
        surrogate: ModelSurrogate | None = None,
        resolution: float = 0.0,
    ) -> None:
        self.starts, self.surrogate = starts, surrogate or starts.surrogate
        self._settings = method, tol, max_iter, progress
        self.runs: list[Run] = []
        self.slack = max(AGREEMENT * self.surrogate.total_weight, resolution)

    @property
    def best(self) -> Run:
        return min(self.runs, key=lambda run: run.rank)

    @property
    def agreeing(self) -> int:
        """How many starts have reached the best value."""
        best = self.best
        return sum(self.agree(run, best) for run in self.runs)

    def agree(self, run: Run, other: Run) -> bool:
        return run.rank[:2] == other.rank[:2] and abs(run.rank[2] - other.rank[2]) <= self.slack

    def run_starts(self, count: int | None, first: Vector | None) -> None:
        """Run `count` starts, or as many as it takes for several to agree on the best."""
        while len(self.runs) < count if count else not self._is_settled():
            x = first if first is not None and not self.runs else self.starts.draw(len(self.runs))
            self.runs.append(self.run(x, self.best if self.runs else None))

    def run(self, x: Vector, rival: Run | None) -> Run:
        """Descend from ``x`` until it has roughly converged, or has no prospect of beating the rival."""
        run = Run(Descent(self.surrogate, x, *self._settings))
        descent, rough = run.descent, self.slack * ROUGH_TOL / AGREEMENT
        target = rival.rank[2] + self.slack if rival and not any(rival.rank[:2]) else np.inf
        slow = 0
        while descent.status is Status.RUNNING and (descent.remaining > rough or not descent.tol):
            before = descent.objective
            for _ in range(STRETCH):
                if descent.advance(1).remaining <= rough and descent.tol:
                    break
            hopeless = descent.objective - HORIZON * (before - descent.objective) / STRETCH > target
            if (slow := (slow + 1) * hopeless) >= 2:
                run.dropped = True
                return run
        if -np.inf < descent.objective < target and not run.fault and self.surrogate is self.starts.surrogate:
            run.handicap = spike_gain(self.starts.views, descent.bound)  # type: ignore[arg-type]
        return run

    def revive(self) -> None:
        """Put the best run's dead components to use."""
        for _ in range(sum(group.size for group in self.starts.views.groups)):
            moves = Moves(self.starts, self.best.descent.bound)  # type: ignore[arg-type]
            proposals = (x for dead in moves.dead()[:1] for _, x in zip(range(3), moves.revivals(*dead), strict=False))
            if not any(self._try(x) for x in proposals):
                return

    def explore(self) -> None:
        """Move from the best optimum until many moves in a row fail: more, the fewer starts had found it."""
        groups, failures = self.starts.views.groups, 0
        if not groups or self._is_easy():
            return
        states = sum(group.size - 1 for group in groups)
        moves = Moves(self.starts, self.best.descent.bound)  # type: ignore[arg-type]
        for attempt in itertools.count():
            each = BRIEF_PATIENCE if self.agreeing > len(self.runs) * 2 / 3 else PATIENCE
            patience = states * each if self.agreeing >= CONFIRMATIONS else MOST_FAILURES
            if failures >= min(patience, MOST_FAILURES) or self._spent >= BUDGET:
                return
            if self._try(moves.draw(attempt)):
                moves, failures = Moves(self.starts, self.best.descent.bound), 0  # type: ignore[arg-type]
            else:
                failures += 1

    def _try(self, x: Vector) -> bool:
        """Let a run from ``x`` take the best run's place if it is better."""
        best = self.best
        run = self.run(x, best)
        if run.dropped or run.rank >= best.rank or self.agree(run, best) or run.fault:
            return False
        run.moves, self.runs[self.runs.index(best)] = best.moves + 1, run
        return True

    def _is_settled(self) -> bool:
        count = len(self.runs)
        if not self.starts.views.groups:
            updates = self.surrogate.updates
            exact = not self.surrogate.has_latents and (not updates.numerical or updates.quadratic)
            return count >= (1 if exact else 2) and (self.agreeing == count or count >= FEWEST_STARTS)
        if count < FEWEST_STARTS:
            return False
        # Half of the budget is kept for moves, which do more than starts where there are many states.
        confirmed = count >= USUAL_STARTS and self.agreeing >= CONFIRMATIONS
        return confirmed or count >= MOST_STARTS or self._spent >= BUDGET / 2 or self._is_easy()

    def _is_easy(self) -> bool:
        return self.agreeing == len(self.runs) and median(run.descent.n_iter for run in self.runs) <= EASY

    @property
    def _spent(self) -> float:
        return self.surrogate.n_passes * sum(runner.numbers for runner in self.starts.surrogate.runners)
