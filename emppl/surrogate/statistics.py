"""A derived surrogate's sufficient statistics, for methods that average them or draw minibatches."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from emppl.errors import ModelError
from emppl.protocol import Bound, Vector
from emppl.surrogate.bound import ModelBound, NumericalBound, Pass
from emppl.surrogate.compiling import to_host
from emppl.surrogate.expectation import Totals
from emppl.surrogate.merging import Summary, combined
from emppl.surrogate.rows import Rows
from emppl.surrogate.sweep import Points

if TYPE_CHECKING:
    from emppl.surrogate.derived import ModelSurrogate


class ModelStatistics:
    """Meets `emppl.protocol.Statistics`. Statistics are a list with a `Summary` for each term."""

    def __init__(self, surrogate: "ModelSurrogate") -> None:
        self.surrogate = surrogate
        free = {position for position, size in enumerate(surrogate.space.coordinates.sizes) if size}
        for term in surrogate.expectation.terms:
            if not term.exact and any(blocks & free for _, blocks in term.reads):
                raise ModelError(
                    f"Site {term.site!r} has no sufficient statistics, so the complete data are no exponential family, "
                    "which the methods 'stochastic', 'variance_reduced' and 'mirror' need. Use method='auto'."
                )
        # Rows that have been counted as part of a pass, but not yet visited.
        self._prepaid = 0

    @cached_property
    def n_rows(self) -> int:
        if not self.surrogate.in_memory:
            raise ModelError(
                "Minibatches are drawn at random from all the rows, which fit_batches never holds at once. "
                "Use method='auto' there, or pass the data to fit."
            )
        return self.surrogate.n_rows

    def of(self, bound: Bound) -> list[Summary]:
        assert isinstance(bound, ModelBound)
        return _summaries(bound.local.totals)

    def minibatch(self, size: int, rng: np.random.Generator) -> Callable[[Vector], list[Summary]]:
        parts = zip(self.surrogate.parts, self._cumulative_weights, strict=True)
        rows = [_drawn(part.rows, ends, -(-size * part.rows.size // self.n_rows), rng) for part, ends in parts]
        sample = self.surrogate.on_rows(rows)
        sample.guided = False

        def statistics(x: Vector) -> list[Summary]:
            self._prepaid -= sum(own.size for own in rows)
            if self._prepaid < 0:
                self._prepaid += self.n_rows
                self.surrogate.n_passes += 1
            return _summaries(sample.sweep(Points(x)).totals)

        return statistics

    def blend(self, *weighted: tuple[float, list[Summary]]) -> list[Summary]:
        terms = enumerate(self.surrogate.expectation.terms)
        return [combined(term, [(weight, own[number]) for weight, own in weighted]) for number, term in terms]

    def maximize(self, statistics: list[Summary], x: Vector) -> Vector:
        totals = Totals([own.totals for own in statistics], [own.reference for own in statistics])
        kind = NumericalBound if self.surrogate.updates.numerical else ModelBound
        y = kind(self.surrogate, x, given=Pass(0.0, totals, [])).minimize()
        # Negative weights can give statistics that no data has.
        return y if np.isfinite(y).all() else x

    @cached_property
    def _cumulative_weights(self) -> list[Any]:
        return [None if part.rows.weight is None else part.rows.weight.cumsum() for part in self.surrogate.parts]


def _summaries(totals: Totals) -> list[Summary]:
    return [Summary(*own) for own in zip(*to_host(totals), strict=True)]


def _drawn(rows: Rows, ends: Any, size: int, rng: np.random.Generator) -> Rows:
    """Rows drawn in proportion to their weights, with the total weight of all."""
    if size >= rows.size:
        return rows
    if ends is None:
        return rows.take(rng.integers(rows.size, size=size), np.full(size, rows.size / size))
    return rows.take(np.searchsorted(ends, rng.random(size) * ends[-1]), np.full(size, ends[-1] / size))
