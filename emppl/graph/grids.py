"""When all rows may share one grid of nodes for a continuous latent."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from emppl.graph.factors import Factor

# From this many rows on, nodes that all rows share are worth their greater number: the pass becomes a matrix product.
MANY_ROWS = 2000
# The reach in prior standard deviations and the spacing of such a grid, at each refinement. Later ones adapt.
GRIDS = ((6.0, 0.25), (7.0, 0.175), (8.0, 0.1))


def shared_grids(factors: Sequence[Factor], refinement: int) -> dict[str, Any]:
    """Nodes for a lone standard-looking latent in many rows whose readers have no covariates, as in item response."""
    readers = [factor for factor in factors if any(state.latent.continuous for state in factor.states)]
    states = [state for factor in readers for state in factor.states if state.latent.continuous]
    latents = {state.latent for state in states}
    if len(latents) != 1 or refinement >= len(GRIDS) or any(np.prod(state.shape) > 1 for state in states):
        return {}
    (latent,) = latents
    own = [factor for factor in readers if factor.site is latent.site]
    others = [factor for factor in readers if factor not in own]
    fixed = len(own) == 1 and own[0].fixed_normal()
    if not fixed or np.prod(latent.shape) < MANY_ROWS or not _tabulated(others):
        return {}
    (mean, sd), (reach, spacing) = fixed, GRIDS[refinement]
    steps = round(reach / spacing)
    return {latent.site.name: mean + sd * spacing * np.arange(-steps, steps + 1)}


def _tabulated(readers: Iterable[Factor]) -> bool:
    """Discrete readers bound each cell's information, so that a grid can resolve every row's posterior."""
    return all(factor.site.record.discrete and not factor.has_covariates() for factor in readers)
