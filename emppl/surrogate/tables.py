"""Log-tables over variables, and the three ways of removing a variable: summing, maximizing and sampling.

Gradients do the backward pass. That of the sum is the posterior. Maximizing and sampling route the gradient through
one chosen state, so that it marks the jointly best or a jointly drawn assignment.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from emppl.families.base import POSSIBLE
from emppl.families.elementary import log_of_positive

# A variable's number, and how many steps back it is read.
Slot = tuple[int, int]


@dataclass(frozen=True)
class Table:
    """An array with an axis for each slot, then one for each level, then the rows. Any axis may broadcast.

    Where `mask`, over the axes of levels and rows, is false, the table is 0. It is kept apart so that a constant
    transition matrix stays constant.
    """

    scope: tuple[Slot, ...]
    array: Any
    mask: Any = None

    def over(self, scope: Sequence[Slot]) -> Any:
        """The array, with an axis for each slot of a wider scope."""
        order = [self.scope.index(slot) for slot in scope if slot in self.scope]
        array = self.array.transpose([*order, *range(len(order), self.array.ndim)])
        array = jnp.expand_dims(array, [axis for axis, slot in enumerate(scope) if slot not in self.scope])
        return array if self.mask is None else jnp.where(self.mask, array, 0.0)

    def renamed(self, names: Mapping[Slot, Slot]) -> "Table":
        return replace(self, scope=tuple(names.get(slot, slot) for slot in self.scope))


def union(tables: Iterable[Table]) -> tuple[Slot, ...]:
    """Every slot of these tables, in order."""
    return tuple(sorted({slot for table in tables for slot in table.scope}))


def _exponentials(array: Any, axis: int) -> tuple[Any, Any]:
    top = array.max(axis)
    scaled = jnp.exp(array - jnp.expand_dims(top, axis))
    total = scaled.sum(axis)
    return log_of_positive(total) + top, (scaled, total)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _log_sum_exp(array: Any, axis: int) -> Any:
    return _exponentials(array, axis)[0]


_log_sum_exp.defvjp(_exponentials, lambda axis, saved, weight: (saved[0] * jnp.expand_dims(weight / saved[1], axis),))


class Sum:
    """Removes variables by summing probabilities."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    # Variables that are removed before any others.
    first: Collection[int] = ()

    def shape(self, scope: Iterable[Slot]) -> tuple[int, ...]:
        return tuple(self.sizes[variable] for variable, _ in scope)

    def join(self, tables: Sequence[Table]) -> Table:
        scope = union(tables)
        first, *rest = sorted((table.over(scope) for table in tables), key=jnp.size)
        return Table(scope, sum(rest, first))

    def remove(self, table: Table, slot: Slot) -> Table:
        axis = table.scope.index(slot)
        shape = self.shape(table.scope) + table.array.shape[len(table.scope) :]
        return Table(
            tuple(s for s in table.scope if s != slot), self.reduce(jnp.broadcast_to(table.array, shape), axis)
        )

    def reduce(self, array: Any, axis: int) -> Any:
        return _log_sum_exp(array, axis)

    def lift(self, table: Table, width: int, weight: Any) -> Table:
        """Add up the units of the deepest level within each unit of its parent."""
        array = table.over(table.scope) * (1.0 if weight is None else weight)
        return Table(table.scope, array.sum(-2) * (width // array.shape[-2]))

    def for_steps(self) -> Callable[[Any], "Sum"]:
        """The algebra for each step of a loop."""
        return lambda step: self

    def eliminate(self, tables: Sequence[Table], slots: Iterable[Slot]) -> list[Table]:
        """Remove slots one at a time, the one with the smallest joint table first."""
        tables, pending = list(tables), set(slots).intersection(union(tables))
        while pending:
            neighbours: dict[Slot, set[Slot]] = {slot: set() for slot in pending}
            for table in tables:
                for slot in pending.intersection(table.scope):
                    neighbours[slot].update(table.scope)
            slot = min(pending, key=lambda slot: (slot[0] not in self.first, prod(self.shape(neighbours[slot])), slot))
            joint = self.join([table for table in tables if slot in table.scope])
            tables = [*(table for table in tables if slot not in table.scope), self.remove(joint, slot)]
            pending.remove(slot)
        return tables


def _entry(array: Any, choice: Any, axis: int) -> Any:
    return jnp.where(jax.nn.one_hot(choice, array.shape[axis], axis=axis, dtype=bool), array, 0.0).sum(axis)


class Max(Sum):
    """Removes variables by keeping their best state, once those that stand for integrals are summed out."""

    def __init__(self, sizes: Sequence[int], integrated: Collection[int]) -> None:
        super().__init__(sizes)
        self.first = integrated

    def remove(self, table: Table, slot: Slot) -> Table:
        return Sum(self.sizes).remove(table, slot) if slot[0] in self.first else super().remove(table, slot)

    def reduce(self, array: Any, axis: int) -> Any:
        return _entry(array, array.argmax(axis), axis)


class Draw(Sum):
    """Sums variables out, with the gradient through a state drawn from their conditional distribution."""

    def __init__(self, sizes: Sequence[int], key: Any) -> None:
        super().__init__(sizes)
        self.key = key

    def reduce(self, array: Any, axis: int) -> Any:
        self.key, key = jax.random.split(self.key)
        frozen = jax.lax.stop_gradient(array)
        choice = jax.random.categorical(key, frozen - frozen.max(axis, keepdims=True), axis)
        return super().reduce(frozen, axis) + _entry(array - frozen, choice, axis)

    def for_steps(self) -> Callable[[Any], Sum]:
        self.key, key = jax.random.split(self.key)
        return lambda step: Draw(self.sizes, jax.random.fold_in(key, step))


class Meter(Sum):
    """Follows an elimination without arrays. A table's `array` is its number of units in one row."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        self.joints: list[Table] = []

    def entries(self, table: Table) -> int:
        return prod(self.shape(table.scope)) * int(table.array)

    def join(self, tables: Sequence[Table]) -> Table:
        self.joints.append(Table(union(tables), max(table.array for table in tables)))
        return self.joints[-1]

    def remove(self, table: Table, slot: Slot) -> Table:
        return Table(tuple(s for s in table.scope if s != slot), table.array)

    def lift(self, table: Table, width: int, weight: Any) -> Table:
        return Table(table.scope, max(table.array // width, 1))


def tempered(array: Any, temperature: Any) -> Any:
    """A table scaled by `temperature`, with its impossible entries kept so."""
    return jnp.where(array < POSSIBLE, array, jnp.where(temperature == 0, 0.0, temperature * array))
