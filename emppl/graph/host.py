"""Values of expressions that involve only data.

Common operations run in NumPy: JAX would compile each alone, and would fill in every broadcast.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from emppl.graph.nodes import Node, Op, compact, name_of, walk

# What a NaN becomes as an integer: out of range as an index, where JAX would make it 0.
NOT_AN_INTEGER = np.iinfo(np.int32).min

_COUNTING: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copy": np.asarray,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "select_n": _select,
    "sqrt": np.sqrt,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


def runs_elementwise(node: Op) -> bool:
    """Whether `elementwise` can compute this node."""
    return node.operation.name in _ELEMENTWISE or node.operation.name in ("convert_element_type", "integer_pow")


def elementwise(node: Op, operands: Sequence[Any]) -> Any:
    """Apply a node's operation to arrays of any shapes that broadcast."""
    name = node.operation.name
    with np.errstate(all="ignore"):
        if name == "integer_pow":
            result = operands[0] ** node.operation.params["y"]
        elif name == "convert_element_type":
            truncates = operands[0].dtype.kind == "f" and node.dtype.kind == "i"
            result = np.where(np.isfinite(operands[0]), operands[0], NOT_AN_INTEGER) if truncates else operands[0]
        else:
            result = _ELEMENTWISE[name](*operands)
        return np.asarray(result).astype(node.dtype, copy=False)


def evaluate(root: Node, given: Mapping[Any, Any] | None = None) -> Any:
    """The value of an expression, with length 1 on axes along which it is known to be constant."""
    if root.value is not None:
        return root.value
    values = dict(given or {})
    for node in walk([root], lambda node: node.value is not None):
        if node.value is not None:
            values[node] = node.value
        elif isinstance(node, Op):
            values[node] = _compute(node, [values[child] for child in node.inputs])
            if not node.sources:
                node.value = values[node]
    return values[root]


def full(node: Node, given: Mapping[Any, Any] | None = None) -> Any:
    """The value of an expression, as a read-only array of its whole shape."""
    return np.broadcast_to(evaluate(node, given), node.shape)


def without_wrapping(index: Node) -> Node:
    """An index array as it was before JAX wrapped negative entries around, so that a code of -1 is caught."""
    name = name_of(index)
    if not isinstance(index, Op):
        return index
    if name in ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape"):
        inputs = tuple(without_wrapping(child) for child in index.inputs)
        return index if inputs == index.inputs else index.on(inputs)
    if name == "select_n" and not index.sources and np.prod(index.shape) > 1:
        test, plain, wrapped = index.inputs[:3]
        if name_of(test) in ("lt", None) and name_of(wrapped) == "add" and wrapped.inputs[0] is plain:
            return plain
    return index


def _compute(node: Op, operands: list[Any]) -> Any:
    name, params = node.operation.name, node.operation.params
    if all(isinstance(operand, np.ndarray) for operand in operands):
        if runs_elementwise(node):
            result = elementwise(node, operands)
            return result.reshape(result.shape or (1,) * len(node.shape))
        operands = [np.broadcast_to(array, child.shape) for array, child in zip(operands, node.inputs, strict=True)]
        moved = _move(name, params, node, operands)
        if moved is not None:
            return compact(np.asarray(moved))
    operation = node.operation
    if name == "gather" and not node.sources:
        # A bad index then gives a NaN, which is reported if a site reads it.
        operation = operation.edited(mode=jax.lax.GatherScatterMode.FILL_OR_DROP, fill_value=_poison(node.dtype))
        operands = [operands[0], full(without_wrapping(node.inputs[1]))]
    with jax.ensure_compile_time_eval():
        # Copies, since JAX pins an array that it has seen to one precision.
        result = operation.function(*(np.array(x) if isinstance(x, np.ndarray) else x for x in operands))[node.slot]
    return result if jax.dtypes.issubdtype(result.dtype, jax.dtypes.extended) else np.asarray(result)


def _poison(dtype: Any) -> Any:
    return {"f": np.nan, "i": max(NOT_AN_INTEGER, -(2 ** (8 * dtype.itemsize - 1)))}.get(getattr(dtype, "kind", ""), 0)


def _move(name: str, params: Mapping[str, Any], node: Op, operands: list[Any]) -> Any:
    match name:
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
            return operands[0].reshape([sizes.get(axis, 1) for axis in range(len(node.shape))])
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return operands[0].reshape(node.shape)
        case "transpose":
            return operands[0].transpose(params["permutation"])
        case "rev":
            return np.flip(operands[0], params["dimensions"])
        case "slice":
            strides = params["strides"] or (1,) * len(node.shape)
            return operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "tile":
            return np.tile(operands[0], params["reps"])
        case "iota":
            axis = params["dimension"]
            return along(np.arange(node.shape[axis], dtype=node.dtype), axis, len(node.shape))
    return None


def counting(length: int) -> Any:
    """0, 1, 2, ... as a read-only array that is shared while in use: on narrow data, copies would outweigh it."""
    array = _COUNTING.get(length)
    if array is None:
        array = _COUNTING[length] = np.arange(length, dtype=np.int32 if length < 2**31 else int)
        array.flags.writeable = False
    return array


def along(values: Any, axis: int, rank: int) -> Any:
    """A vector as an array of `rank` axes that varies along one of them."""
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])
