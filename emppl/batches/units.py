"""Which rows of a batch's arguments make up each independent unit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from emppl.graph import Graph
from emppl.graph.levels import Level


class Axis(NamedTuple):
    """An axis of an observed site along which the unit changes."""

    site: str
    root: Level
    # The root's unit for each row.
    units: Any

    @property
    def places(self) -> Any:
        """Each row's unit, as a number from 0 up to but not including 1."""
        return self.units / self.root.size


def row_axes(graph: Graph) -> list[Axis]:
    """The longest first. A batch that is one unit has none."""
    return sorted((axis for root in graph.roots for axis in _axes(root)), key=lambda axis: -len(axis.units))


def rows_between(axes: list[Axis], start: float, stop: float) -> dict[int, Any]:
    """For each length of axis, the rows of the units whose place is in a range."""
    rows: dict[int, Any] = {}
    for axis in axes:
        if len(axis.units) not in rows:
            rows[len(axis.units)] = np.flatnonzero((axis.places >= start) & (axis.places < stop))
    return rows


def _axes(root: Level) -> Iterator[Axis]:
    found: dict[tuple[str, int], Any] = {}
    for level in root.descend():
        for factor, owner in level.factors.items():
            units = level.root_units(owner)
            for axis in range(units.ndim if factor.site.role == "observed" else 0):
                line = units[tuple(slice(None) if other == axis else 0 for other in range(units.ndim))]
                if line.min() < line.max():
                    own = found.setdefault((factor.site.name, axis), np.zeros(factor.site.record.shape[axis], int))
                    own[factor.box[axis].ravel()] = line
                    break
    return (Axis(site, root, units) for (site, _), units in found.items())
