"""Narrowing a function that has its own derivative rule. Inlining would lose the rule: softplus would be flat at 0."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from emppl.errors import ModelError
from emppl.graph import host
from emppl.graph.cells import Column, Index, narrowed
from emppl.graph.nodes import Leaf, Node, Op, Operation, Rowed, Shape, abstract, flatten
from emppl.graph.program import Constants, Program
from emppl.graph.pushdown import Blocked, Pushdown, Rule, Uneven

# For each axis of an operand, the axis of the result that it follows, if any. None for an operand that is not read.
Following = list[int | None] | None


def custom_derivative(pushdown: Pushdown, node: Op, index: Index) -> Node:
    """The expression for one cell of a `custom_jvp_call`: the function and its derivative rule, both narrowed."""
    # The closures below outlive the graph, so they must not hold the node and its data.
    operation, slot, shape, rule = node.operation, node.slot, node.shape, pushdown.rule
    kinds = [abstract(operand) for operand in node.inputs]
    axes = [axis for axis, i in enumerate(index) if i is not None]
    floats = [position for position, kind in enumerate(kinds) if kind.dtype.kind == "f"]
    jaxpr = operation.params["call_jaxpr"]
    narrow = _narrow(rule, lambda *xs: [jaxpr_as_fun(jaxpr)(*xs)[slot]], kinds, shape, axes)
    if narrow is None or not axes:
        raise Blocked(axes)
    primal, reads = narrow

    def tangent(*both: Any) -> Sequence[Any]:
        def function(*varied: Any) -> Any:
            given = dict(zip(floats, varied, strict=True))
            return operation.function(*(given.get(i, x) for i, x in enumerate(both[: len(kinds)])))[slot]

        return jax.jvp(function, [both[i] for i in floats], list(both[len(kinds) :]))

    def derivative(xs: Sequence[Any], dxs: Sequence[Any]) -> Any:
        found = _narrow(rule, tangent, kinds + [kinds[i] for i in floats], shape, axes)
        expected = reads + [reads[i] for i in floats]
        if found is None or any(a is not None and a != b for a, b in zip(found[1], expected, strict=True)):
            raise ModelError("A function with a custom derivative mixes rows. Write it with plain JAX operations.")
        return tuple(found[0](*xs, *(dxs[i] for i in floats)))

    function = jax.custom_jvp(lambda *xs: primal(*xs)[0])
    function.defjvp(derivative)
    operands = [
        pushdown.at(operand, tuple(None if a is None else index[a] for a in read or [None] * len(operand.shape)))
        for operand, read in zip(node.inputs, reads, strict=True)
    ]
    operation_at_cell = Operation(
        "custom_narrow", lambda *xs: [function(*xs)], {"call_jaxpr": jaxpr, "axes": (*axes, slot)}
    )
    return Op(operation_at_cell, operands, narrowed(shape, index), node.dtype)


class _Inside(Pushdown):
    """Notes where a function reads its operands."""

    def __init__(self, rule: Rule, rank: int) -> None:
        super().__init__(rule, rank, {})
        self.operands: dict[Node, tuple[Index, Leaf]] = {}

    def read(self, leaf: Rowed, index: Index) -> Node:
        if leaf in self.operands:
            raise Uneven(None)
        self.operands[leaf] = index, Leaf(narrowed(leaf.shape, index), leaf.dtype)
        return self.operands[leaf][1]


def _narrow(
    rule: Rule, function: Callable[..., Any], kinds: list[Any], shape: Shape, axes: list[int]
) -> tuple[Callable[..., list[Any]], list[Following]] | None:
    """The function for one position on `axes` of its results, if that needs only the same position of its operands."""
    inside = _Inside(rule, len(shape))
    index = tuple(host.along(np.arange(n), a, len(shape)) if a in axes else None for a, n in enumerate(shape))
    arguments = [Rowed(kind.shape, kind.dtype) for kind in kinds]
    try:
        results = [inside.at(node, index) for node in flatten(jax.make_jaxpr(function)(*kinds), arguments)]
    except Uneven:
        return None
    positions = {id(i): axis for axis, i in enumerate(index) if i is not None}
    found = [inside.operands.get(argument, (None, argument)) for argument in arguments]
    strays = any(i is not None and id(i) not in positions for read, _ in found for i in read or ())
    if strays or any(node.reads(Column) for node in results):
        return None
    constants = Constants()
    program = Program.of(results, [leaf for _, leaf in found], constants)
    reads = [None if read is None else [positions.get(id(i)) for i in read] for read, _ in found]
    return lambda *xs: program((), constants.arrays, xs), reads
