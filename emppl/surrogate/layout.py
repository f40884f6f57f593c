"""Laying the units and cells that belong to some rows out in rectangles, padded where the nesting is ragged."""

from math import prod
from typing import Any

import numpy as np

from emppl.graph.factors import Factor
from emppl.graph.levels import Level, is_identity

PADDING = -1


def members(owner: Any, size: int, parents: Any) -> Any:
    """For each entry of `parents`, along a new last axis, the positions in `owner` that name it."""
    if owner.size == size and is_identity(owner):
        return parents[..., None]
    counts = np.bincount(owner, minlength=size)
    order, held = np.argsort(owner, kind="stable"), np.where(parents == PADDING, 0, counts[parents])
    slots = np.arange(max(int(held.max()), 1))
    positions = np.minimum((counts.cumsum() - counts)[parents][..., None] + slots, owner.size - 1)
    return np.where(slots < held[..., None], order[positions], PADDING)


def lay_levels(root: Level, rows: Any) -> dict[Level, Any]:
    """Each level's units, with an axis for the rows and one for each level down to it."""
    units = {root: rows}
    for level in root.descend():
        for child in level.children:
            units[child] = members(child.owner, level.size, units[level])
    return units


class Placement:
    """Where a factor's cells lie.

    Its axes are one for each level, one for the cells that share a unit, and then the inner axes: those of its own
    along which the unit does not change.
    """

    def __init__(self, factor: Factor, owner: Any, size: int, units: Any) -> None:
        self.factor, shape = factor, factor.shape
        self.outer = [axis for axis, length in enumerate(owner.shape) if length > 1]
        self.inner = [axis for axis, length in enumerate(shape) if length > 1 and axis not in self.outer]
        self.source = members(owner.reshape(-1), size, units)
        self.depth = units.ndim - 1
        self.extent = self.source.shape[1:] + tuple(shape[axis] for axis in self.inner)
        self.padded = bool(self.source.min() == PADDING)
        self._in_order = self.source.size == owner.size and is_identity(self.source)

    def lay(self, array: Any) -> Any:
        """An array over the factor's cells as (rows, axes..., events...), of length 1 where it is constant."""
        rank, shape = len(self.factor.shape), self.factor.shape
        events = array.shape[rank:]
        others = [axis for axis in range(rank) if axis not in self.outer and axis not in self.inner]
        array = array.transpose([*others, *self.outer, *self.inner, *range(rank, array.ndim)])[(0,) * len(others)]
        outer, rest = array.shape[: len(self.outer)], array.shape[len(self.outer) : array.ndim - len(events)] + events
        if prod(outer) == 1:
            return array.reshape((1,) * self.source.ndim + rest)
        whole = tuple(shape[axis] for axis in self.outer)
        array = np.broadcast_to(array, whole + rest).reshape(-1, *rest)
        laid = array.reshape(self.source.shape + rest) if self._in_order else array[np.maximum(self.source, 0)]
        # Codes in long format, such as each answer's item, are often the same in every row.
        coded = laid.dtype.kind == "i" and self.source.shape[-1] > 1
        if (outer != whole or coded) and not self.padded:
            for axis in range(self.source.ndim if outer != whole else 1):
                first = laid.take([0], axis)
                laid = first if np.array_equal(laid, np.broadcast_to(first, laid.shape)) else laid
        return laid

    def presence(self) -> Any:
        """How much each laid cell counts: None, booleans or weights."""
        present = None if self.factor.present is None else self.lay(self.factor.present)
        if self.padded:
            real = (self.source != PADDING).reshape(self.source.shape + (1,) * len(self.inner))
            present = real if present is None else present & real
        if self.factor.weight is None:
            return present
        return self.lay(self.factor.weight) * (1.0 if present is None else present)

    def cells(self) -> Any:
        """Each laid cell's flat position among the factor's cells, or `PADDING`."""
        laid = self.lay(np.arange(prod(self.factor.shape)).reshape(self.factor.shape))
        real = (self.source != PADDING).reshape(self.source.shape + (1,) * len(self.inner))
        return np.where(real, laid, PADDING)


def cells_per_row(root: Level) -> Any:
    """How many cells each row holds, if that varies."""
    counts = np.zeros(root.size, int)
    ragged = False
    for level in root.descend():
        for owner in level.factors.values():
            if level is not root or owner.size != root.size or not is_identity(owner):
                ragged = True
                counts += np.bincount(level.root_units(owner).reshape(-1), minlength=root.size)
    return counts if ragged and counts.min() != counts.max() else None
