"""Reading a NumPyro model and its data into a factor graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax

from emppl.graph import cells as cells  # The rules of the pushdown and its driver import each other, in this order.
from emppl.graph.factors import Factor, read_factors
from emppl.graph.inputs import Arguments
from emppl.graph.levels import Level, arrange
from emppl.graph.sites import Model, read_model
from emppl.graph.weights import count_observations, weigh

__all__ = ["Graph", "read_graph"]


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's factors, arranged by the independent units that they belong to."""

    model: Model
    roots: list[Level]
    # Factors outside every unit: priors, and penalties or constants that count in the likelihood.
    loose: list[Factor]
    n_obs: float


def read_graph(
    model: Callable[..., Any],
    arguments: Arguments,
    *,
    priors: bool = True,
    integrate: Collection[str] = (),
    maximize: Collection[str] = (),
) -> Graph:
    """Read a model on its arguments, or raise a `ModelError` or `DataError` that says why it cannot be fitted."""
    with jax.enable_x64(True):
        read = read_model(model, arguments, integrate, maximize)
        factors, chains = read_factors([site for site in read.sites if priors or site.role != "prior"])
    roots, loose = arrange(factors)
    for root in roots:
        weigh(root)
    return Graph(read, roots, loose, count_observations(roots, chains))
