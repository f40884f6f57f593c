"""Sharing the Hessians of row-wise terms among points that lie near each other.

They cost several times the rest of a pass, and only steer the M-step: no value or gradient depends on them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from emppl.protocol import Vector
from emppl.surrogate.expectation import Totals
from emppl.surrogate.rowwise import RowWise
from emppl.surrogate.terms import Term

# Hessians of fewer numbers than this are computed in every pass.
DEAR = 100_000
# Points are near within this complete-data divergence for each observation: about a third of a standard deviation.
NEAR = 0.05
# A small component can move far without much divergence, so Hessians are renewed after this many uses in any case.
MOST_USES = 25


def are_dear(terms: Sequence[Term], n_rows: int) -> bool:
    """Whether the Hessians of these terms are worth passes of their own."""
    return n_rows * sum(term.work * term.width for term in terms if isinstance(term, RowWise) and term.curved) > DEAR


@dataclass(eq=False)
class Hessians:
    """The totals of a pass that computed Hessians at ``x`` under these `guides`, with the bound's value and slope."""

    x: Vector
    guides: Any
    totals: Totals
    value: float
    gradient: Vector
    uses: int = 0

    def serve(self, y: Vector, guides: Any, evaluate: Callable[[Vector], tuple[float, Vector]], weight: float) -> bool:
        """Whether they will do at ``y``. `evaluate` gives the bound from their own totals."""
        if guides is not self.guides or self.uses >= MOST_USES:
            return False
        divergence = evaluate(y)[0] - self.value - self.gradient @ (y - self.x)
        return bool(abs(divergence) < NEAR * weight * (guides[0].emphasis if guides else 1.0))

    def added_to(self, totals: Totals, terms: Sequence[Term]) -> Totals:
        """The totals of a pass that computed no Hessians, with these."""
        self.uses += 1
        completed = [
            (*own[:2], other[2]) if isinstance(term, RowWise) and term.curved else own
            for term, own, other in zip(terms, totals.totals, self.totals.totals, strict=True)
        ]
        return totals._replace(totals=completed)
