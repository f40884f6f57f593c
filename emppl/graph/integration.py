"""How each latent without a finite support is integrated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from emppl.errors import ModelError

if TYPE_CHECKING:
    from emppl.graph.factors import Factor

# From this many rows on, nodes that all rows share are worth their greater number: the pass becomes a matrix product.
MANY_ROWS = 2000
# The reach in prior standard deviations and the spacing of such a grid, at each refinement. Later ones adapt.
GRIDS = ((6.0, 0.25), (7.0, 0.175), (8.0, 0.1))
FEWEST_COUNTS, MOST_COUNTS = 32, 2**15


@dataclass(frozen=True)
class Treatment:
    """What to integrate, and how finely."""

    # Continuous latents, each with the reason for that role.
    latents: Mapping[str, str]
    refinement: int = 0
    # Observed sites whose missing values other sites need.
    gaps: frozenset[str] = frozenset()
    # Latents on a shared grid, with its nodes.
    grids: Mapping[str, Any] = field(default_factory=dict)

    def truncation(self, name: str, largest: int) -> int:
        """How many values of an unbounded count to sum over, given the largest count in the data."""
        size = (FEWEST_COUNTS + 16 * (largest // 8)) << self.refinement
        if size > MOST_COUNTS:
            raise ModelError(
                f"Site {name!r} is a count latent whose sum has not settled within {MOST_COUNTS} values. "
                "Model counts this large by a continuous latent."
            )
        return size


class NeedsIntegration(Exception):
    """A present cell reads a missing value of these sites."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


def shared_grids(factors: Sequence["Factor"], refinement: int) -> dict[str, Any]:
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
    reach, spacing = GRIDS[refinement]
    return {
        latent.site.name: fixed[0] + fixed[1] * spacing * np.arange(-round(reach / spacing), round(reach / spacing) + 1)
    }


def _tabulated(readers: Iterable["Factor"]) -> bool:
    """Discrete readers bound each cell's information, so that a grid can resolve every row's posterior."""
    return all(factor.site.record.discrete and not factor.has_covariates() for factor in readers)
