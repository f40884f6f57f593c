"""A model with the options that decide what it means."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from emppl.graph import read_graph
from emppl.graph.inputs import Arguments, snapshot
from emppl.surrogate import ModelSurrogate


@dataclass(frozen=True)
class Specification:
    """All that is needed to derive a surrogate from data."""

    model: Callable[..., Any]
    priors: bool
    fixed: Mapping[str, Any]
    integrate: Collection[str]
    maximize: Collection[str]

    def surrogate(self, arguments: Arguments) -> ModelSurrogate:
        """Read the model on these arguments."""
        graph = read_graph(
            self.model, snapshot(arguments), priors=self.priors, integrate=self.integrate, maximize=self.maximize
        )
        return ModelSurrogate(graph, self.fixed)


def generator(seed: Any) -> np.random.Generator:
    """NumPy's generator for an integer or a JAX key. A key made from an integer gives the same one as that integer."""
    if np.shape(seed) or jax.dtypes.issubdtype(getattr(seed, "dtype", int), jax.dtypes.prng_key):
        seed = int.from_bytes(np.asarray(jax.random.key_data(seed)).astype(">u4").tobytes())
    return np.random.default_rng(int(seed) % 2**128)
