"""The rows on which a search runs."""

import numpy as np

from emppl.search.views import Views
from emppl.surrogate import ModelSurrogate

# A sample has at least this many observations, and this many for each parameter.
FEWEST_OBSERVATIONS, FOR_EACH_PARAMETER = 8192, 10
FEWEST_ROWS = 64
# Wide rows bring their own data for the parameters of their columns: this many columns count as one observation.
COLUMNS = 16


def search_views(surrogate: ModelSurrogate, rng: np.random.Generator) -> Views:
    """The views of the surrogate itself, or of a subsample with the same total weight if the data is large."""
    parts = surrogate.parts
    steps = [max((tier.widths[-1] for tier in part.plan.root.descend() if tier.links), default=1) for part in parts]
    observations = sum(part.rows.size * own for part, own in zip(parts, steps, strict=True))
    cells = sum(max((field.size for field in part.rows.fields), default=0) for part in parts)
    share = max(
        FEWEST_OBSERVATIONS / max(observations, 1),
        FOR_EACH_PARAMETER * surrogate.space.size / max(observations, cells / COLUMNS, 1),
    )
    sizes = [min(max(int(share * part.rows.size), FEWEST_ROWS), part.rows.size) for part in parts]
    if sum(sizes) > sum(part.rows.size for part in parts) / 2:
        surrogate.guided = True
        return Views(surrogate, parts, [slice(None)] * len(parts))
    picks, rows = [], []
    for part, size in zip(parts, sizes, strict=True):
        weight = part.rows.weight
        if size == part.rows.size:
            pick, weights = np.arange(size), weight
        else:
            chances = None if weight is None else weight / weight.sum()
            pick = np.sort(rng.choice(part.rows.size, size, replace=weight is not None, p=chances))
            weights = np.full(size, part.rows.total_weight / size)
        picks.append(pick)
        rows.append(part.rows.take(pick, weights))
    sample = surrogate.on_rows(rows)
    sample.guided = True
    return Views(sample, parts, picks)
