"""Factors: boxes of a site's cells that share one expression, and the variables that each cell reads."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from emppl.families import Family
from emppl.families.normal import Normal
from emppl.graph import host
from emppl.graph.cells import Column, State, columns_of
from emppl.graph.nodes import Node, Shape
from emppl.graph.records import Density
from emppl.graph.sites import Latent, Site


@dataclass(eq=False)
class Variable:
    """The part ``latent[region]`` of a latent, whose rows are summed over side by side.

    The steps of a chain have a `depth`, the longest lag at which they are read. `entries[lag]` is then the variable
    that the first step reads at ``lag + 1``, and `exits[lag]` names the step `lag` before the last, if it is read.
    """

    latent: Latent
    region: tuple[int | slice, ...]
    steps: bool = False
    depth: int = 0
    entries: list["Variable"] = field(default_factory=list)
    exits: dict[int, "Variable"] = field(default_factory=dict)

    @property
    def axes(self) -> list[int]:
        """The site's axes that remain."""
        return [axis for axis, part in enumerate(self.region) if isinstance(part, slice)]

    @property
    def shape(self) -> Shape:
        return np.broadcast_to(0, self.latent.cells)[self.region].shape

    @property
    def count(self) -> int:
        return prod(self.shape)

    def rows(self, array: Any) -> Any:
        """An array over the site's cells as a vector over this variable's rows."""
        return np.broadcast_to(array, self.latent.cells)[self.region].reshape(-1)

    def entries_of(self, array: Any) -> Any:
        """An array of the latent's shape as (rows, entries). Only a continuous latent has several entries in a row."""
        array = np.broadcast_to(array, self.latent.shape)
        array = np.moveaxis(array, self.axes, range(len(self.axes))) if self.latent.continuous else array[self.region]
        return array.reshape(self.count, -1)

    def from_entries(self, array: Any) -> Any:
        """The inverse of `entries_of`, for a continuous latent."""
        others = [size for axis, size in enumerate(self.latent.shape) if axis not in self.axes]
        return np.moveaxis(array.reshape(*self.shape, *others), range(len(self.axes)), self.axes)

    def evidence(self) -> Any:
        """Each row's known state, or -1. A masked cell gets one arbitrary state, so that it adds 0."""
        site, latent = self.latent.site, self.latent
        if latent.integrated or (site.data is None and site.unmasked is None):
            return None
        known: Any = -1 if site.data is None else np.where(site.gaps, -1, site.filled - latent.lowest)
        return self.rows(known if site.unmasked is None else np.where(site.unmasked, known, np.maximum(known, 0)))


class Use(NamedTuple):
    """Each cell reads row `owner` of a variable, or the row `lag` steps before it."""

    variable: Variable
    owner: Any
    lag: int = 0


@dataclass(eq=False)
class Factor:
    """One density of a site, on a box of its cells. Host arrays have the box's axes; None means all ones."""

    site: Site
    density: Density
    # The site's cells along each axis.
    box: tuple[Any, ...]
    args: dict[str, Node]
    gate: Node | None
    present: Any
    weight: Any
    states: list[State]
    # The observations, cleaned.
    observed: Column | None
    uses: dict[State, Use] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return tuple(positions.size for positions in self.box)

    @property
    def family(self) -> Family | None:
        return self.density.family

    def fixed_normal(self) -> tuple[float, float] | None:
        """The mean and standard deviation, if this is a latent's normal prior and they are plain numbers."""
        if self.site.role != "latent" or type(self.family) is not Normal:
            return None
        loc, scale = self.args["loc"], self.args["scale"]
        return None if loc.sources or scale.sources else (host.evaluate(loc).item(), host.evaluate(scale).item())

    def has_covariates(self) -> bool:
        """Whether any data but the observations varies along the rows of the latents."""
        shapes = [column.array.shape for column in columns_of(self.args.values()) if column is not self.observed]
        rows = {axis for use in self.uses.values() for axis, size in enumerate(use.owner.shape) if size > 1}
        return any(shape[axis] > 1 for shape in shapes for axis in rows)
