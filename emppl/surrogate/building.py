"""Turning a factor into the cheapest kind of term that is exact for it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from emppl.errors import DataError
from emppl.families import Family
from emppl.families.base import EPS, IMPOSSIBLE
from emppl.families.multivariate_normal import IncompleteNormal, MultivariateNormal
from emppl.graph import checks, host
from emppl.graph.cells import Column, State, columns_of
from emppl.graph.factors import Variable
from emppl.graph.nodes import Free, Node, Op, compact, name_of, walk
from emppl.graph.program import Constants, Program
from emppl.surrogate.expressions import Expression, Source
from emppl.surrogate.layout import Placement
from emppl.surrogate.regression import Regression
from emppl.surrogate.rows import digests
from emppl.surrogate.rowwise import RowWise
from emppl.surrogate.tables import Slot
from emppl.surrogate.terms import Lookup, Moments, Term

MOST_COVARIATES = 512
# A pass computes the Hessian of a row-wise term in at most this many values.
MOST_CURVED = 64
# Numbers of groups are rounded up to this times a power of 4, so that new data rarely changes a shape.
FEWEST_GROUPS = 64

_LINEAR = (
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "pad", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "tile", "split", "unstack"),
)


class Fields:
    """Collects the arrays that vary along the rows of a part."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrays: list[Any] = []

    def add(self, laid: Any, events: int = 0) -> int:
        """File an array of (rows, axes..., events...) with its events first."""
        laid = np.broadcast_to(laid, (self.size, *laid.shape[1:]))
        laid = np.moveaxis(laid, range(laid.ndim - events, laid.ndim), range(1, events + 1))
        self.arrays.append(laid)
        return len(self.arrays) - 1


class TermBuilder:
    """Builds one term, with its constants, and adds what varies along the rows to `fields`."""

    def __init__(self, placement: Placement, numbers: Mapping[Variable, int], fields: Fields) -> None:
        self.placement, self.factor, self.numbers, self.fields = placement, placement.factor, numbers, fields
        self.constants = Constants()
        self.family, self.args, self.gate = self.factor.family, dict(self.factor.args), self.factor.gate
        self.rank = len(self.factor.shape)
        self._laid: dict[Column, Any] = {}
        self._sources: dict[Any, Source] = {}
        # The pools of a grouped term, as the position of one of the laid cells of each.
        self._groups: tuple[Any, ...] | None = None

    def build(self) -> Term:
        self.args.pop("mean", None)
        if (
            isinstance(self.family, IncompleteNormal)
            and all(self.laid(c).all() for c in columns_of([self.args["seen"]]))
            and self.args["seen"].sources
        ):
            self.family = MultivariateNormal(self.family.size)
            del self.args["seen"]
        gate = self.gate
        if gate and (
            gate.reads(Free)
            or any(prod(self.laid(c).shape[1 + self.placement.depth :]) > 1 for c in columns_of([gate]))
        ):
            self.args["gate"], self.gate = gate, None
        family, varying = self.family, {name for name, node in self.args.items() if self._varying([node])}
        data = ["value", *family.known] if family else []
        plain = bool(data) and isinstance(self.args["value"], Column) and "gate" not in self.args
        plain = plain and not any(self.args[name].reads(Free, State) for name in data)
        if family and plain and not varying - {*data} and (family.tabulated or not self.factor.site.record.discrete):
            return self._moments(data)
        if (
            family
            and plain
            and family.gaussian
            and varying - {"value"} == {"loc"}
            and self._is_affine(self.args["loc"])
        ):
            return self._regression()
        discrete = self.factor.site.record.discrete or not plain
        if "gate" not in self.args and discrete and (not varying or self._group([*self.args.values()])):
            return self.lookup()
        if plain and self._group([node for name, node in self.args.items() if name not in data]):
            return self._moments(data)
        return self._rowwise(data if plain else [])

    def lookup(self) -> Lookup:
        """The term for a factor whose cells are pooled whole."""
        return Lookup(**self._common(self.args))

    def laid(self, column: Column) -> Any:
        """A column as (rows, axes..., events...), with a usable value wherever no present cell reads it."""
        if column not in self._laid:
            array, present = column.array, self.factor.present
            array = array.reshape(array.shape[: self.rank] + tuple(size for size in column.shape if size > 1))
            if present is not None:
                needed = present.any(tuple(a for a in range(self.rank) if array.shape[a] == 1), keepdims=True)
                needed = np.broadcast_to(needed, array.shape[: self.rank])
                stand_in = array[np.unravel_index(int(needed.argmax()), needed.shape)]
                if column is not self.factor.observed:
                    array = np.where(
                        needed.reshape(needed.shape + (1,) * stand_in.ndim), array, np.nan_to_num(stand_in)
                    )
            self._laid[column] = self.placement.lay(array)
        return self._laid[column]

    def expression(self, node: Node, *, pooled: bool, given: Sequence[Node] = (), shape: Any = None) -> Expression:
        """The expression of a node, over pools or over the cells of a block."""
        stops = set(given)
        leaves = [
            n
            for n in walk([node], lambda n: n in stops or not n.sources)
            if n in stops or isinstance(n, Column | State)
        ]
        sources = [Source("given", given.index(n)) if n in stops else self._source(n, pooled) for n in leaves]
        program = Program.of([node], leaves, self.constants)
        shape = node.shape[self.rank :] if shape is None else shape
        return Expression(program, tuple(sources), tuple(leaf.shape for leaf in leaves), shape)

    def slot(self, state: State) -> Slot:
        use = self.factor.uses[state]
        return self.numbers[use.variable], use.lag

    def _states(self, nodes: Sequence[Node]) -> list[State]:
        return sorted((s for s in self.factor.states if any(s in node.sources for node in nodes)), key=self.slot)

    @cached_property
    def states(self) -> list[State]:
        return self._states([*self.args.values()])

    def _varying(self, nodes: Sequence[Node]) -> list[Column]:
        value = self.factor.observed if self.fields.size else None
        # In a single row, such as one long sequence, the units within it are what must be pooled.
        axes = 2 + self.placement.depth if self.fields.size == 1 else 1
        return [column for column in columns_of(nodes) if column is value or prod(self.laid(column).shape[:axes]) > 1]

    def _source(self, leaf: Node, pooled: bool) -> Source:
        if isinstance(leaf, State):
            return Source("state", self.states.index(leaf), lowest=leaf.latent.lowest, size=leaf.latent.size)
        assert isinstance(leaf, Column)
        if (leaf, pooled) not in self._sources:
            laid, events = self.laid(leaf), sum(size > 1 for size in leaf.shape)
            if pooled and self._groups is not None:
                source = Source("constant", self.constants.add(_at(laid, self._groups)), events)
            else:
                source = self._file(laid, events, always=bool(self._varying([leaf])))
            self._sources[leaf, pooled] = source
        return self._sources[leaf, pooled]

    def _file(self, laid: Any, events: int = 0, *, always: bool = False) -> Source:
        if always or len(laid) > 1:
            return Source("field", self.fields.add(laid, events), events)
        return Source("constant", self.constants.add(np.array(laid[0])), events)

    def _pools(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        if self._groups is not None:
            return (len(self._groups[0]),)
        axes, varying = len(self.placement.extent), self._varying(nodes)
        shapes = [self.laid(column).shape[1 : 1 + axes] for column in columns_of(nodes) if column not in varying]
        return np.broadcast_shapes((1,) * axes, *shapes)

    def _common(self, pooled: Mapping[str, Node], others: Sequence[Node] = ()) -> dict[str, Any]:
        """The fields of every kind of term, given the arguments that are evaluated once for each pool."""
        presence = self.placement.presence()
        reads = {name: frozenset(s.position for s in n.sources if isinstance(s, Free)) for name, n in self.args.items()}
        common = {
            "site": self.factor.site.name,
            "family": self.family,
            "scope": tuple(map(self.slot, self.states)),
            "sizes": tuple(state.latent.size for state in self.states),
            "extent": self.placement.extent,
            "depth": self.placement.depth,
            "pools": self._pools([*pooled.values(), *others]),
            "arguments": tuple((name, self.expression(node, pooled=True)) for name, node in pooled.items()),
            "reads": tuple(reads.items()),
            "code": self._sources.get("code"),
            "presence": None if presence is None else self._file(presence),
        }
        if self.gate is not None:
            own, self.states = self.states, self._states([self.gate])
            common |= {
                "gate": self.expression(self.gate, pooled=False, shape=()),
                "gate_scope": tuple(map(self.slot, self.states)),
            }
            self.states = own
        return common

    def _observe(self, names: Sequence[str]) -> dict[str, Any]:
        """Check the observations against the support, and file the base measure."""
        family, value = self.family, self.args["value"]
        assert family is not None and isinstance(value, Column)
        data = {name: _cells(self.args[name], self.rank) for name in names}
        inside = np.asarray(family.supports(data))
        if not inside.all():
            if self.factor.gate is None and (row := checks.flagged_row(self.factor, ~inside)):
                raise DataError(
                    f"Site {self.factor.site.name!r}, row {row}: the value is outside the support of its distribution, "
                    f"which takes {family.requirement}. Recode or drop the row, or choose another distribution."
                )
            flags = inside.reshape(inside.shape + (1,) * family.value_rank)
            data["value"] = np.where(flags, data["value"], np.asarray(family.filler, value.dtype))
            self._laid[value] = self.placement.lay(
                data["value"].reshape(inside.shape + tuple(n for n in value.shape if n > 1))
            )
        with np.errstate(all="ignore"):
            base = np.asarray(family.log_base(data), float)
        base = base if inside.all() else np.where(inside, base, IMPOSSIBLE)
        if not base.ndim and base == 0:
            return {"checked": True}
        presence, depth = self.placement.presence(), self.placement.depth
        laid = (
            self.placement.lay(base) if presence is None else np.where(presence, self.placement.lay(base), 0) * presence
        )
        summed = np.broadcast_to(laid, (len(laid), *self.placement.extent)).sum(tuple(range(1 + depth, laid.ndim)))
        return {"checked": True, "base": Source("field", self.fields.add(summed))}

    def _by_pool(self, reduce: Callable[[Any], Any], pools: tuple[int, ...]) -> Source:
        """A summary of a sample of the observations in each pool."""
        value, axes = self.factor.observed, len(self.placement.extent)
        assert value is not None
        laid = self.laid(value)
        laid = laid.reshape(laid.shape[: 1 + axes] + value.shape[self.rank :])
        kept = [1 + axis for axis in range(axes) if self._groups is None and pools[axis] > 1]
        merged = [axis for axis in range(1 + axes) if axis not in kept]
        steps = [
            max(laid.shape[axis] // (255 if axis else 1023), 1) if axis in merged else 1 for axis in range(1 + axes)
        ]
        sample = np.moveaxis(laid[tuple(slice(None, None, step) for step in steps)], merged, range(len(merged)))
        summary = reduce(sample.reshape(-1, *sample.shape[len(merged) :]))
        shape = [laid.shape[1 + axis] if 1 + axis in kept else 1 for axis in range(len(pools))]
        events = value.shape[self.rank :]
        return Source("constant", self.constants.add(np.asarray(summary, float).reshape(*shape, *events)), len(events))

    def _resolution(self, pools: tuple[int, ...], roundings: float) -> Source:
        family = self.family or Family()

        def resolution(rows: Any) -> Any:
            ordered = np.sort(np.abs(family.transform(rows)), axis=0)
            # The middle of the values that are not 0.
            middle = np.minimum((len(rows) + (ordered == 0).sum(0, keepdims=True)) // 2, len(rows) - 1)
            typical = np.take_along_axis(ordered, middle, 0)[0]
            return roundings * EPS * np.where(typical > 0, typical, 1.0)

        return self._by_pool(resolution, pools)

    def _moments(self, data: Sequence[str]) -> Moments:
        assert self.family is not None
        observed = self._observe(data)
        common = self._common({name: node for name, node in self.args.items() if name not in data})
        return Moments(
            **common,
            **observed,
            data=tuple((name, self.expression(self.args[name], pooled=False)) for name in data),
            shared_centre=self._by_pool(self.family.shared_centre, common["pools"]),
            resolution=self._resolution(common["pools"], 1),
        )

    def _regression(self) -> Regression:
        mean, observed = self.args["loc"], self._observe(["value"])
        covariates = self._varying([mean])
        common = self._common({n: node for n, node in self.args.items() if n not in ("loc", "value")}, [mean])
        axes = tuple(range(1 + len(self.placement.extent)))
        return Regression(
            **common,
            **observed,
            value=self.expression(self.args["value"], pooled=False),
            mean=self.expression(mean, pooled=True, given=covariates),
            covariates=tuple(self._source(column, False) for column in covariates),
            covariate_means=self.constants.add(np.concatenate([self.laid(c).mean(axes).ravel() for c in covariates])),
            resolution=self._resolution(common["pools"], 16),
        )

    def _rowwise(self, data: Sequence[str]) -> RowWise:
        observed = self._observe(data) if data else {}
        roots = [*self.args.values()]
        varying = set(self._varying(roots))

        def is_hoisted(node: Node) -> bool:
            return node.reads(Free) and node.dtype.kind == "f" and varying.isdisjoint(node.sources)

        hoisted = [
            node for node in walk(roots, lambda node: is_hoisted(node) or not node.reads(Free)) if is_hoisted(node)
        ]
        common = self._common(
            {name: node for name, node in self.args.items() if varying.isdisjoint(node.sources)}, hoisted
        )
        size = sum(prod(node.shape) for node in hoisted)
        return RowWise(
            **common,
            **observed,
            hoisted=tuple(self.expression(node, pooled=True, shape=node.shape) for node in hoisted),
            cell=tuple((n, self.expression(node, pooled=False, given=hoisted)) for n, node in self.args.items()),
            resolution=self._resolution(common["pools"], 16) if self.factor.observed else None,
            curved=0 < size <= MOST_CURVED,
        )

    def _group(self, nodes: Sequence[Node]) -> bool:
        """Pool the cells by their covariates, if those are a few whole numbers and functions of them."""
        axes = 1 + len(self.placement.extent)
        varying = [self.laid(column) for column in self._varying(nodes)]
        whole = [laid for laid in varying if laid.dtype.kind != "f" or _is_whole(laid[:64]) and _is_whole(laid)]
        if not whole:
            return False
        shape = np.broadcast_shapes(*(self.laid(column).shape[:axes] for column in columns_of(nodes)))
        static = self._pools(nodes)
        keys = [*whole, np.arange(prod(static)).reshape(1, *static)]
        most = max(prod(shape) // 4, 1024)
        rng = np.random.default_rng(0)
        for count in (256, None) if prod(shape) > 4096 else (None,):
            # A small sample rejects continuous covariates quickly.
            cells = None if count is None else tuple(rng.integers(size, size=count) for size in shape)
            flat = [
                np.broadcast_to(k, shape + k.shape[axes:]).reshape(prod(shape), -1) if cells is None else _at(k, cells)
                for k in keys
            ]
            _, first, code = np.unique(digests(flat), return_index=True, return_inverse=True)
            groups = np.unravel_index(first, shape) if cells is None else tuple(axis[first] for axis in cells)
            seen = [laid if cells is None else _at(laid, cells) for laid in varying]
            code = code.reshape(shape) if cells is None else code
            if len(first) > most or not all(
                (_at(laid, groups)[code] == part).all() for laid, part in zip(varying, seen, strict=True)
            ):
                return False
        size = FEWEST_GROUPS
        while size < len(first):
            size *= 4
        self._groups = np.unravel_index(np.resize(first, min(size, prod(shape))), shape)
        self._sources["code"] = self._file(code.astype(np.int32), always=True)
        return True

    def _is_affine(self, mean: Node) -> bool:
        varying = self._varying([mean])
        if sum(prod(column.shape) for column in varying) > MOST_COVARIATES or isinstance(self.family, IncompleteNormal):
            return False
        degrees: dict[Node, float] = {column: 1 if column.dtype.kind == "f" else np.inf for column in varying}
        for node in walk([mean], lambda node: not node.reads(Column)):
            if isinstance(node, Op) and node.reads(Column):
                degrees[node] = _degree(node, [degrees.get(child, 0) for child in node.inputs])
        return degrees[mean] == 1


def _degree(node: Op, degrees: list[float]) -> float:
    """A node's degree as a polynomial in the covariates."""
    name = name_of(node)
    if name in ("mul", "dot_general"):
        return sum(degrees)
    if name in _LINEAR or (name == "convert_element_type" and node.dtype.kind == "f") or not any(degrees):
        return max(degrees)
    if name == "select_n" and not degrees[0]:
        return max(degrees)
    return degrees[0] if name in ("div", "gather", "dynamic_slice", "take") and not any(degrees[1:]) else np.inf


def _cells(node: Node, rank: int) -> Any:
    """Plain data as (cells..., events...)."""
    if isinstance(node, Column):
        return node.array.reshape(node.array.shape[:rank] + node.shape[rank:])
    return host.full(node)


def _at(laid: Any, cells: tuple[Any, ...]) -> Any:
    return laid[tuple(index if size > 1 else 0 * index for index, size in zip(cells, laid.shape, strict=False))]


def _is_whole(array: Any) -> bool:
    return bool((compact(array) % 1 == 0).all())
