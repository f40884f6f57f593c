"""What a race on a subsample says about all the data."""

import numpy as np

from emppl.algorithms import measure_curvature
from emppl.algorithms.problem import Matrix
from emppl.protocol import Vector
from emppl.search.race import Race, Run

# Distinct optima of a subsample that are tried on all the data, if they are within this many standard errors.
FINALISTS, MARGIN = 3, 3.0
# The softest directions of a subsample that the last descent knows from its start.
SECANTS = 30


def finalists(race: Race) -> list[Vector]:
    """The distinct optima that could be the best on all the data, the likeliest first."""
    found: list[Run] = []
    # Between samples, a log-likelihood ratio varies by about the root of twice its size.
    best, reach = race.best.rank, 2 * MARGIN**2 * race.inflation
    for run in sorted(race.runs, key=lambda run: run.rank):
        close = run.rank[:2] == best[:2] and run.rank[2] - best[2] <= reach
        if close and not run.dropped and not any(race.agree(run, other) for other in found):
            found.append(run)
    return [run.descent.x for run in found[:FINALISTS]]


def secants_if_clear(race: Race) -> Matrix | None:
    """The curvature at the best run, if the subsample shows beyond doubt that this is no saddle."""
    if not race.best.is_sound:
        return None
    curvature = measure_curvature(race.surrogate, race.best.bound)
    return curvature.secants(SECANTS) if curvature.smallest > MARGIN / np.sqrt(race.surrogate.n_rows) else None
