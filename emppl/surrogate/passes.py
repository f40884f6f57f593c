"""Running the compiled E-step over every part, on all cores, with as little care as is exact."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import isnan
from typing import Any

import jax
import numpy as np

from emppl.protocol import Vector
from emppl.surrogate import chains
from emppl.surrogate.compiling import call, to_device, to_host
from emppl.surrogate.forward_backward import count_pieces
from emppl.surrogate.parts import Part, cost_of
from emppl.surrogate.space import Coordinates
from emppl.surrogate.sweep import Guide, Sweep, compiled_sweep

CORES = os.cpu_count() or 1
# One compiled loop uses one core, so threads share the blocks. Each needs about this many numbers to be worth waking.
THREAD_NUMBERS = 100_000
# Up to this many numbers, scoring each cell alone costs less than compiling a second way to do it.
DIRECT_NUMBERS = 100_000
# After a pass that needed more care, this many more take it before the faster way is tried again.
CAREFUL_PASSES = 20

_THREADS = ThreadPoolExecutor(CORES, thread_name_prefix="emppl")


class Runner:
    """Makes passes over one part."""

    def __init__(self, part: Part, coordinates: Coordinates, cells: Any, constants: Any) -> None:
        self.part, self.coordinates, self.cells, self.constants = part, coordinates, cells, constants
        plan, rows = part.plan, part.rows
        self.numbers = rows.size * (cost_of(plan).total + sum(term.work for term in plan.terms))
        lengths = [tier.widths[-1] for tier in plan.root.descend() if tier.links]
        cut = any(count_pieces(length, rows.shape[1]) > 1 for length in lengths)
        direct = rows.capacity * sum(np.prod(term.sizes) * term.work for term in plan.terms) < DIRECT_NUMBERS
        self.least_care = self.care = chains.SCALED if direct and not cut else chains.PIECES
        self.most_care = chains.LOGS if lengths else chains.SCALED
        self._careful_passes = 0
        self._sweeps: dict[tuple[int, str], Callable[..., Sweep]] = {}

    def on(self, part: Part) -> "Runner":
        """A runner for other rows of the same plan."""
        return Runner(part, self.coordinates, self.cells, self.constants)

    @cached_property
    def neutral(self) -> Guide:
        """The guide that changes nothing."""
        plan, (count, length) = self.part.plan, self.part.rows.shape
        tilts = [np.zeros((count, plan.sizes[variable], *widths, length)) for variable, widths in plan.widths.items()]
        return to_device(Guide(1.0, tilts))  # type: ignore[no-any-return]

    def run(self, anchor: Vector, trial: Vector, mode: str, guide: Guide | None = None) -> Sweep:
        """One pass, repeated with more care if it was not exact."""
        self._careful_passes -= 1
        care = self.care if self._careful_passes > 0 else self.least_care
        if mode in ("max", "draw", "terms"):
            care = self.most_care
        result = self._run(care, anchor, trial, mode, guide)
        while care < self.most_care and isnan(result.log_likelihood) and np.isfinite(anchor).all():
            result = self._run(care := care + 1, anchor, trial, mode, guide)
            if not isnan(result.log_likelihood):
                self.care, self._careful_passes = care, CAREFUL_PASSES
        return result

    @cached_property
    def _spans(self) -> list[Any]:
        used = self.part.rows.used
        threads = int(np.clip(self.numbers // THREAD_NUMBERS, 1, min(CORES, used)))
        ends = np.linspace(0, used, threads + 1).astype(int)
        return to_device(list(np.column_stack([ends[:-1], ends[1:]])))  # type: ignore[no-any-return]

    def _run(self, care: int, anchor: Vector, trial: Vector, mode: str, guide: Guide | None) -> Sweep:
        data = self.cells, self.constants, self.part.rows.blocks
        if (care, mode) not in self._sweeps:
            sweep = compiled_sweep(self.coordinates, self.part.plan, care, mode)
            if len(self._spans) > 1:
                # An empty span compiles it once, where the threads would each do so.
                call(sweep, (anchor, trial), to_device(np.zeros(2, int)), data, guide)
            self._sweeps[care, mode] = sweep
        sweep = self._sweeps[care, mode]
        if len(self._spans) == 1:
            result: Sweep = call(sweep, (anchor, trial), self._spans[0], data, guide)
            return result._replace(log_likelihood=float(np.asarray(result.log_likelihood)))

        def share(span: Any) -> Any:
            return to_host(call(sweep, (anchor, trial), span, data, guide))

        others = [_THREADS.submit(share, span) for span in self._spans[1:]]
        return add_sweeps([share(self._spans[0]), *(future.result() for future in others)])


def add_sweeps(sweeps: Sequence[Sweep]) -> Sweep:
    """The result of a pass from those of passes over its shares of the rows."""
    log_likelihood, totals, detail = jax.tree.map(
        lambda first, *rest: sum(rest, first), *((sweep.log_likelihood, sweep.totals, sweep.detail) for sweep in sweeps)
    )
    return Sweep(float(log_likelihood), totals, sweeps[0].references, detail)
