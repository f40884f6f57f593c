"""Filing a factor's data as fields and constants, and its nodes as expressions that read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from emppl.graph.cells import Column, State, columns_of
from emppl.graph.factors import Variable
from emppl.graph.nodes import Node, compact, walk
from emppl.graph.program import Constants, Program
from emppl.surrogate.expressions import Expression, Source
from emppl.surrogate.layout import Placement
from emppl.surrogate.rows import digests
from emppl.surrogate.slots import NodeValues
from emppl.surrogate.tables import Slot

# Numbers of groups are rounded up to this times a power of 4, so that new data rarely changes a shape.
FEWEST_GROUPS = 64
# Summaries of the observations are taken from about this many of them.
SAMPLE = 1023


class Fields:
    """Collects the arrays that vary along the rows of a part."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrays: list[Any] = []

    def add(self, laid: Any, events: int = 0) -> int:
        """File an array of (rows, axes..., events...) with its events first."""
        laid = np.broadcast_to(laid, (self.size, *laid.shape[1:]))
        self.arrays.append(np.moveaxis(laid, range(laid.ndim - events, laid.ndim), range(1, events + 1)))
        return len(self.arrays) - 1


class Filer:
    """Files what one term needs: `constants` of its own, and what varies along the rows in the part's `fields`."""

    def __init__(self, placement: Placement, numbers: Mapping[Variable, int], fields: Fields) -> None:
        self.placement, self.factor, self.numbers, self.fields = placement, placement.factor, numbers, fields
        self.constants = Constants()
        self.rank = len(self.factor.shape)
        # Each cell's pool, if pools are groups of cells with equal covariates; and one laid cell of each group.
        self.code: Source | None = None
        self._groups: tuple[Any, ...] | None = None
        self._laid: dict[Column, Any] = {}
        self._sources: dict[tuple[Column, bool], Source] = {}

    def laid(self, column: Column) -> Any:
        """A column as (rows, axes..., events...), with a usable value wherever no present cell reads it."""
        if column not in self._laid:
            array, present = column.array, self.factor.present
            if present is not None and column is not self.factor.observed:
                needed = present.any(tuple(axis for axis in range(self.rank) if array.shape[axis] == 1), keepdims=True)
                needed = np.broadcast_to(needed, array.shape[: self.rank])
                stand_in = np.nan_to_num(array[np.unravel_index(int(needed.argmax()), needed.shape)])
                array = np.where(needed.reshape(needed.shape + (1,) * stand_in.ndim), array, stand_in)
            self.lay(column, array)
        return self._laid[column]

    def lay(self, column: Column, array: Any) -> None:
        """Use these values for a column."""
        events = tuple(size for size in column.shape if size > 1)
        self._laid[column] = self.placement.lay(array.reshape(array.shape[: self.rank] + events))

    def slot(self, state: State) -> Slot:
        use = self.factor.uses[state]
        return self.numbers[use.variable], use.lag

    def states_of(self, nodes: Sequence[Node]) -> list[State]:
        """The states on which these nodes depend, in the order of their slots."""
        leaves = {leaf for node in nodes for leaf in node.sources}
        leaves.update(*(leaf.states for leaf in list(leaves) if isinstance(leaf, NodeValues)))
        return sorted((state for state in self.factor.states if state in leaves), key=self.slot)

    def varying(self, nodes: Sequence[Node]) -> list[Node]:
        """The leaves of these nodes that differ between the rows of a pool."""
        value = self.factor.observed if self.fields.size else None
        # In a single row, such as one long sequence, the units within it are what must be pooled.
        axes = 2 + self.placement.depth if self.fields.size == 1 else 1
        columns = [c for c in columns_of(nodes) if c is value or prod(self.laid(c).shape[:axes]) > 1]
        return [*columns, *{leaf for node in nodes for leaf in node.sources if isinstance(leaf, NodeValues)}]

    def pools(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        """The shape of the cells that have their own values of these nodes, apart from what is `varying`."""
        if self._groups is not None:
            return (len(self._groups[0]),)
        axes, varying = len(self.placement.extent), self.varying(nodes)
        shapes = [self.laid(column).shape[1 : 1 + axes] for column in columns_of(nodes) if column not in varying]
        return np.broadcast_shapes((1,) * axes, *shapes)

    def expression(
        self, node: Node, states: Sequence[State], *, pooled: bool, given: Sequence[Node] = (), shape: Any = None
    ) -> Expression:
        """The expression of a node, over these states, and over pools or the cells of a block."""
        stops = set(given)
        reached = walk([node], lambda other: other in stops or not other.sources)
        leaves = [leaf for leaf in reached if leaf in stops or isinstance(leaf, Column | State | NodeValues)]
        sources = [Source("given", given.index(n)) if n in stops else self._source(n, states, pooled) for n in leaves]
        program = Program.of([node], leaves, self.constants)
        shape = node.shape[self.rank :] if shape is None else shape
        return Expression(program, tuple(sources), tuple(leaf.shape for leaf in leaves), shape)

    def file(self, laid: Any, events: int = 0, *, always: bool = False) -> Source:
        """A laid array as a field, or as a constant if it is the same in every row."""
        if always or len(laid) > 1:
            return Source("field", self.fields.add(laid, events), events)
        return Source("constant", self.constants.add(np.array(laid[0])), events)

    def summary(self, reduce: Callable[[Any], Any], pools: tuple[int, ...]) -> Source:
        """A summary of a sample of the observations in each pool."""
        value, axes = self.factor.observed, 1 + len(self.placement.extent)
        assert value is not None
        laid, events = self.laid(value), value.shape[self.rank :]
        laid = laid.reshape(laid.shape[:axes] + events)
        kept = [axis for axis in range(1, axes) if self._groups is None and pools[axis - 1] > 1]
        merged = [axis for axis in range(axes) if axis not in kept]
        flat = np.linspace(0, prod(laid.shape[axis] for axis in merged) - 1, SAMPLE).astype(int)
        cells = np.unravel_index(np.unique(flat), [laid.shape[axis] for axis in merged])
        result = np.asarray(reduce(np.moveaxis(laid, merged, range(len(merged)))[cells]), float)
        shape = [laid.shape[1 + axis] if 1 + axis in kept else 1 for axis in range(len(pools))]
        return Source("constant", self.constants.add(result.reshape(*shape, *events)), len(events))

    def group(self, nodes: Sequence[Node]) -> bool:
        """Pool the cells by their covariates, if those are a few whole numbers and functions of them."""
        if any(node.reads(NodeValues) for node in nodes):
            return False
        axes, static = 1 + len(self.placement.extent), self.pools(nodes)
        varying = [self.laid(column) for column in columns_of(self.varying(nodes))]
        keys = [laid for laid in varying if laid.dtype.kind != "f" or (_is_whole(laid[:64]) and _is_whole(laid))]
        if not keys:
            return False
        keys.append(np.arange(prod(static)).reshape(1, *static))
        shape = np.broadcast_shapes(*(self.laid(column).shape[:axes] for column in columns_of(nodes)))
        rng = np.random.default_rng(0)
        # A small sample rejects continuous covariates quickly.
        for cells in (tuple(rng.integers(size, size=1024) for size in shape), np.indices(shape, sparse=True)):
            every = np.broadcast_arrays(*cells)
            flat = [
                np.broadcast_to(own := _at(key, cells), every[0].shape + own.shape[every[0].ndim :]) for key in keys
            ]
            hashes = digests([own.reshape(every[0].size, -1) for own in flat])
            _, first, code = np.unique(hashes, return_index=True, return_inverse=True)
            groups, code = tuple(axis.flat[first] for axis in every), code.reshape(every[0].shape)
            many = len(first) > max(prod(shape) // 4, 1024)
            if many or not all((_at(laid, groups)[code] == _at(laid, cells)).all() for laid in varying):
                return False
        size = FEWEST_GROUPS
        while size < len(first):
            size *= 4
        self._groups = tuple(np.resize(axis, min(size, prod(shape))) for axis in groups)
        self.code = self.file(code.astype(np.int32), always=True)
        return True

    def _source(self, leaf: Node, states: Sequence[State], pooled: bool) -> Source:
        if isinstance(leaf, State):
            return Source("state", states.index(leaf), lowest=leaf.latent.lowest, size=leaf.latent.size)
        if isinstance(leaf, NodeValues):
            return Source("nodes", 0, 1, places=tuple(sorted(map(states.index, leaf.states))))
        assert isinstance(leaf, Column)
        if (leaf, pooled) not in self._sources:
            laid, events = self.laid(leaf), sum(size > 1 for size in leaf.shape)
            if pooled and self._groups is not None:
                source = Source("constant", self.constants.add(_at(laid, self._groups)), events)
            elif (
                leaf is self.factor.observed
                and self.fields.size
                and max(map(abs, self.factor.site.limits or [128])) < 128
            ):
                source = replace(self.file(laid.astype(np.int8), events, always=True), packed=True)
            else:
                source = self.file(laid, events, always=bool(self.varying([leaf])))
            self._sources[leaf, pooled] = source
        return self._sources[leaf, pooled]


def _at(laid: Any, cells: tuple[Any, ...]) -> Any:
    return laid[tuple(index if size > 1 else 0 * index for index, size in zip(cells, laid.shape, strict=False))]


def _is_whole(array: Any) -> bool:
    array = compact(array)
    return bool((array == np.floor(array)).all())
