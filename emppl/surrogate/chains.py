"""Summing along a chain. The step axis of a table is its last but one."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from emppl.surrogate.forward_backward import forward_backward
from emppl.surrogate.tables import Meter, Slot, Sum, Table, union

# Levels of care. Each is tried when the one before it answers NaN, which it does where it would not be exact.
PIECES, SCALED, LOGS = 0, 1, 2
# Past this many joint states, removing a factorial chain's variables one by one is cheaper than a dense product.
MOST_STATES = 256


def run(algebra: Sum, start: Table, steps: Sequence[Table], depths: Mapping[int, int], length: int, care: int) -> Table:
    """Carry `start`, a table over the last ``depths[v]`` values of each variable, through all the steps."""
    state = tuple(sorted((variable, lag) for variable, depth in depths.items() for lag in range(depth)))
    context = tuple(slot for slot in union([start, *steps]) if slot[0] not in depths)
    if isinstance(algebra, Meter):
        _advance(algebra, start, [Table(table.scope, 1) for table in steps], depths)
        return Table(context + state, algebra.join([Table(context + state, length * start.array)]).array // length)
    batch = jnp.broadcast_shapes(
        start.array.shape[len(start.scope) :],
        *(shape[:-2] + shape[-1:] for shape in (table.over(table.scope).shape[len(table.scope) :] for table in steps)),
    )
    first = jnp.broadcast_to(start.over(context + state), algebra.shape(context + state) + batch)
    moves = [table for table in steps if any(lag for _, lag in table.scope)]
    constant = all(prod(table.array.shape[len(table.scope) :]) == 1 for table in moves)
    small = len(depths) == 1 or prod(algebra.shape(state)) <= MOST_STATES
    if care < LOGS and type(algebra) is Sum and max(depths.values()) == 1 and constant and small and _one_mask(moves):
        return Table(context + state, _scaled(algebra, first, steps, moves, context, state, length, care == PIECES))
    return Table(context + state, _in_logs(algebra, Table(context + state, first), steps, depths, length))


def _one_mask(moves: Sequence[Table]) -> bool:
    return all(table.mask is moves[0].mask for table in moves)


def _advance(algebra: Sum, current: Table, tables: Sequence[Table], depths: Mapping[int, int]) -> Table:
    older = current.renamed({(v, lag): (v, lag + 1) for v, depth in depths.items() for lag in range(depth)})
    return algebra.join(algebra.eliminate([older, *tables], depths.items()))


def _in_logs(algebra: Sum, first: Table, steps: Sequence[Table], depths: Mapping[int, int], length: int) -> Any:
    """The general case. Steps are recomputed on the way back, so that memory is of order steps times states."""
    axes = tuple(axis for axis, slot in enumerate(first.scope) if slot[0] in depths)
    arrays, at_step = [(table.array, table.mask) for table in steps], algebra.for_steps()
    moving = jax.tree.map(lambda array: jnp.moveaxis(array, -2, 0) if array.shape[-2] > 1 else None, arrays)

    @jax.checkpoint
    def step(carry: tuple[Any, Any], row: Any) -> tuple[tuple[Any, Any], None]:
        now = jax.tree.map(lambda whole, part: whole[..., 0, :] if part is None else part, arrays, row[1])
        tables = [Table(table.scope, *parts) for table, parts in zip(steps, now, strict=True)]
        following = _advance(at_step(row[0]), Table(first.scope, carry[0]), tables, depths)
        array = jnp.broadcast_to(following.over(first.scope), first.array.shape)
        top = jax.lax.stop_gradient(array.max(axes, keepdims=True))
        return (array - top, carry[1] + top), None

    offset = jnp.zeros_like(first.array.max(axes, keepdims=True))
    (last, offset), _ = jax.lax.scan(step, (first.array, offset), (jnp.arange(length), moving))
    return last + offset


def _scaled(
    algebra: Sum,
    first: Any,
    steps: Sequence[Table],
    moves: Sequence[Table],
    context: tuple[Slot, ...],
    state: tuple[Slot, ...],
    length: int,
    pieces: bool,
) -> Any:
    """A first-order chain with one transition matrix, for each value of the context."""
    contexts, size = prod(algebra.shape(context)), prod(algebra.shape(state))
    batch = first.shape[len(context + state) :]

    def dense(tables: Sequence[Table], scope: tuple[Slot, ...], tail: tuple[int, ...]) -> Any:
        return jnp.broadcast_to(sum(table.over(scope) for table in tables), algebra.shape(scope) + tail)

    def by_step(array: Any) -> Any:
        """Steps, then every other axis of the levels with the rows."""
        return jnp.moveaxis(array, -2, -1 - len(batch)).reshape(*array.shape[: -1 - len(batch)], length, -1)

    tail = (*batch[:-1], length, batch[-1])
    previous = tuple((variable, 1) for variable, _ in state)
    transition = dense([Table(t.scope, t.array) for t in moves], context + previous + state, (1,) * len(tail))
    emission = by_step(dense([t for t in steps if not any(t is move for move in moves)], context + state, tail))
    mask = None if not moves or moves[0].mask is None else by_step(jnp.broadcast_to(moves[0].mask, tail))
    operands = (
        first.reshape(contexts, size, -1),
        transition.reshape(contexts, size, size),
        emission.reshape(contexts, size, length, -1),
    )

    def one(*each: Any) -> Any:
        return forward_backward(pieces, *each, mask)

    last = one(*(operand[0] for operand in operands)) if contexts == 1 else jax.vmap(one)(*operands)
    return last.reshape(first.shape)
