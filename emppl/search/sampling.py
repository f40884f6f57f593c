"""The rows on which a search runs."""

from collections import Counter
from math import prod

import numpy as np

from emppl.search.views import Views
from emppl.surrogate import ModelSurrogate
from emppl.surrogate.parts import Plan

# A sample has at least this many observations, and this many for each parameter.
FEWEST_OBSERVATIONS, FOR_EACH_PARAMETER = 8192, 10
FEWEST_ROWS = 64
# Wide rows bring their own data for the parameters of their columns: this many columns count as one observation.
COLUMNS = 16
# Beyond this many, reading and writing responsibilities slows a pass down.
FEW_RESPONSIBILITIES = 2**19


def search_views(surrogate: ModelSurrogate, rng: np.random.Generator) -> Views:
    """The views of the surrogate itself, or of a subsample with the same total weight if the data is large."""
    parts = surrogate.parts
    observations = sum(part.rows.size * _steps(part.plan) for part in parts)
    cells = sum(max((field.size for field in part.rows.fields), default=0) for part in parts)
    share = max(
        FEWEST_OBSERVATIONS / max(observations, 1),
        FOR_EACH_PARAMETER * surrogate.space.size / max(observations, cells / COLUMNS, 1),
    )
    sizes = [min(max(int(share * part.rows.size), FEWEST_ROWS), part.rows.size) for part in parts]
    if sum(sizes) > sum(part.rows.size for part in parts) / 2:
        return Views(_prepared(surrogate), parts, [slice(None)] * len(parts))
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
    return Views(_prepared(surrogate.on_rows(rows)), parts, picks)


def _prepared(surrogate: ModelSurrogate) -> ModelSurrogate:
    """Let every pass be the kind that starts and moves need, which spares a compilation, unless that is dear."""
    plans = [(part.rows.size, part.plan) for part in surrogate.parts]
    entries = sum(rows * plan.sizes[v] * prod(widths) for rows, plan in plans for v, widths in plan.widths.items())
    surrogate.guided = entries <= FEW_RESPONSIBILITIES
    return surrogate


def _steps(plan: Plan) -> int:
    """The length of a row's chain: a scan, or a Python loop whose latents read the same parameters."""
    uses = {(term.reads, term.scope) for term in plan.terms if any(blocks for _, blocks in term.reads)}
    scans = [tier.widths[-1] for tier in plan.root.descend() if tier.links]
    return max([1, *scans, *Counter(reads for reads, _ in uses).values()])
