"""A scan as a plate of steps.

A carry that forgets the latents after h steps is a function of the last h of them. Feeding the stacked carries back
through the vectorized body h times therefore gives every step's carry, as shifted copies of the stacked sites.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Var, jaxpr_as_fun
from numpyro import handlers
from numpyro.ops.pytree import PytreeTrace

from emppl.errors import DataError, ModelError
from emppl.graph import distributions, nodes
from emppl.graph.inputs import numeric
from emppl.graph.records import Record, aligned, label


class _Cells(dist.Distribution):  # type: ignore[misc]
    """Stands for a stacked site, to collect the masks of the handlers around its scan."""


def unroll(recorder: Any, msg: dict[str, Any]) -> Any:
    """The value of a scan's message. Its stacked sites then pass through the enclosing handlers, as in NumPyro."""
    body, init, xs, length, reverse = msg["args"]
    xs = jax.tree.map(lambda leaf: numeric(leaf, "xs of scan"), xs)
    length = len(jax.tree.leaves(xs)[0]) if length is None else length
    if not length:
        raise DataError("A scan has no steps. Pass at least one.")
    first = [jnp.asarray(leaf) for leaf in jax.tree.leaves(init)]
    structure: Any = jax.tree.structure(init)
    seen: dict[str, Any] = {}
    number, steps = next(recorder.ledger.numbers), (jnp.arange(length), xs)

    def step(carry: list[Any], row: Any) -> list[Any]:
        inner = recorder.within(row[0])
        # NumPyro hands out conditioned values in the order in which the steps run.
        turn = length - 1 - row[0] if reverse else row[0]
        with ExitStack() as stack:
            stack.enter_context(inner)
            for kind, values in reversed(msg["kwargs"]["substitute_stack"]):
                value_of = partial(_step_value, values, turn, length)
                stack.enter_context(getattr(handlers, kind)(**{f"{kind}_fn": value_of}))
            following, y = body(structure.unflatten(carry), row[1])
        rest, seen["tree"] = jax.tree.flatten((y, list(inner.records.values()), inner.deterministic))
        seen["records"] = inner.records
        return [*map(jnp.asarray, structure.flatten_up_to(following)), *rest]

    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), steps)
    traced = jax.make_jaxpr(step)(first, row)
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(first, traced.out_avals, strict=False)):
        # The body widens its carry, by a plate's broadcasting or by promotion.
        first = [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(first, traced.out_avals, strict=False)]
        traced = jax.make_jaxpr(step)(first, row)
    results = _run(traced, first, jax.tree.leaves(steps), _memory(traced, len(first), seen["records"]), reverse)
    last = structure.unflatten([leaf[0 if reverse else -1] for leaf in results[: len(first)]])
    ys, records, deterministic = seen["tree"].unflatten(results[len(first) :])
    trace = {record.name: _message(replace(record, reverse=reverse), number, length) for record in records}
    trace |= {name: _deterministic(name, value) for name, value in deterministic.items()}
    return (length, None, last), (PytreeTrace(trace), ys)


def enclosed(msg: dict[str, Any]) -> Record:
    """A stacked site, with the name, masks and scale that the handlers around its scan gave it."""
    record: Record = msg["stacked"]
    rank = len(record.shape)
    if msg["fn"].batch_shape != record.shape[: record.batch_rank]:
        raise ModelError(f"Site {msg['name']!r}: a mask around its scan does not match its shape {record.shape}.")
    trailing = rank - record.batch_rank
    masks = [aligned(mask, rank, trailing) for mask in distributions.unwrap(msg["fn"])[1]]
    scale = record.scale
    if msg["scale"] is not None:
        scale = aligned(numeric(msg["scale"], msg["name"]), rank, trailing) * (1.0 if scale is None else scale)
    prefix = msg["name"].removesuffix(record.name)
    plates = tuple((prefix + name, axis) for name, axis in record.plates)
    return replace(record, name=msg["name"], masks=(*record.masks, *masks), scale=scale, plates=plates)


def _step_value(values: Any, turn: Any, length: int, site: dict[str, Any]) -> Any:
    """What `condition` or `substitute` around the scan gives one step. Steps beyond the values are missing."""
    if site["type"] != "sample":
        return None
    value = values(site) if callable(values) else values.get(site["name"])
    if value is None or jnp.ndim(value) <= len(site["kwargs"]["sample_shape"] + site["fn"].shape()):
        return value
    value = jnp.asarray(numeric(value, site["name"]))
    if len(value) > length:
        raise DataError(f"Site {site['name']!r} is given {len(value)} values, but its scan has only {length} steps.")
    if len(value) < length:
        value = jnp.concatenate([value, jnp.full((length - len(value), *value.shape[1:]), np.nan)])
    return value[turn]


def _memory(traced: Any, size: int, records: dict[str, Record]) -> tuple[list[int], int]:
    """The carry leaves that lie on or feed a cycle, and how many steps the others take to forget."""
    arguments = [nodes.Leaf(aval.shape, aval.dtype) for aval in traced.in_avals]
    latents = {label("value", record.number): name for name, record in records.items() if not record.observed}

    def marker(name: str, operand: nodes.Node) -> nodes.Node:
        return nodes.Marker(name, operand) if name in latents else operand

    carry = nodes.flatten(traced, arguments, marker)[:size]
    # Row i says which leaves of the old carry go into leaf i of the new one.
    feeds = np.array([[source in node.sources for source in arguments[:size]] for node in carry], bool)
    reach = feeds = feeds.reshape(size, size)
    for _ in range(size):
        reach = reach | reach @ feeds
    cyclic = reach.diagonal() | reach[reach.diagonal()].any(0)
    sources = [source for leaf in np.flatnonzero(cyclic) for source in carry[leaf].sources]
    remembered = sorted({latents[source.label] for source in sources if isinstance(source, nodes.Marker)})
    if remembered:
        raise ModelError(
            f"The carry of the scan remembers every past value of {', '.join(map(repr, remembered))}: its memory is "
            "unbounded, so the sum over it grows exponentially. Carry only the last few states, or functions of them. "
            "Masked steps at the end of a sequence need no jnp.where to hold the carry."
        )
    depth, pending = 0, ~cyclic
    while pending.any():
        depth, pending = depth + 1, feeds @ pending & ~cyclic
    return np.flatnonzero(cyclic).tolist(), depth


def _run(traced: Any, first: list[Any], steps: list[Any], memory: tuple[list[int], int], reverse: bool) -> list[Any]:
    """Every result of the body, stacked over the steps."""
    cyclic, depth = memory
    function = jaxpr_as_fun(traced)
    carries = [jnp.broadcast_to(leaf, (len(steps[0]), *leaf.shape)) for leaf in first]
    if cyclic:

        def advance(running: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            carry = [dict(zip(cyclic, running, strict=True)).get(i, leaf) for i, leaf in enumerate(first)]
            following = function(*carry, *row)
            return [following[i] for i in cyclic], running

        _, stacked = jax.lax.scan(_pruned(advance), [first[i] for i in cyclic], steps, reverse=reverse)
        for i, leaf in zip(cyclic, stacked, strict=True):
            carries[i] = leaf
    for _ in range(depth):
        for i, (start, following) in enumerate(zip(first, jax.vmap(function)(*carries, *steps), strict=False)):
            if i not in cyclic:
                carries[i] = jnp.concatenate([following[1:], start[None]] if reverse else [start[None], following[:-1]])
    return list(jax.vmap(function)(*carries, *steps))


def _pruned(function: Any) -> Any:
    """The function without its dead code, so that it does not seem to read what it ignores."""

    def pruned(*arguments: Any) -> Any:
        traced, shape = jax.make_jaxpr(function, return_shape=True)(*arguments)
        needed = {var for var in traced.jaxpr.outvars if isinstance(var, Var)}
        kept = []
        for equation in reversed(traced.jaxpr.eqns):
            if needed.intersection(equation.outvars):
                kept.append(equation)
                needed.update(var for var in equation.invars if isinstance(var, Var))
        results = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=kept[::-1]), traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shape), results)

    return pruned


def _message(record: Record, scan: int, length: int) -> dict[str, Any]:
    nested = record.scan is not None
    record = replace(
        record,
        shape=(length, *record.shape),
        batch_rank=record.batch_rank + 1,
        plates=tuple((name, axis + 1) for name, axis in record.plates),
        scan=record.scan if nested else scan,
        time_axis=record.time_axis + nested,
    )
    return _deterministic(record.name, 0) | {
        "type": "sample",
        "stacked": record,
        "fn": _Cells(record.shape[: record.batch_rank]),
        "kwargs": {"rng_key": None, "sample_shape": ()},
        "scale": None,
        "is_observed": record.observed,
        "infer": {},
    }


def _deterministic(name: str, value: Any) -> dict[str, Any]:
    return {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": [], "_control_flow_done": True}
