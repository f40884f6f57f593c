"""Whether an expression is affine in some of its parts."""

from collections.abc import Collection
from math import inf

from emppl.graph.nodes import Node, Op, walk

_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "pad", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "tile", "split", "unstack"),
}


def degree(root: Node, variables: Collection[Node]) -> float:
    """An upper bound on the degree of an expression as a polynomial in these nodes; infinite if it is none."""
    degrees: dict[Node, float] = {node: 1 if node.dtype.kind == "f" else inf for node in variables}
    for node in walk([root], lambda node: node in degrees or not node.sources):
        if isinstance(node, Op) and node not in degrees:
            degrees[node] = _of_result(node, [degrees.get(child, 0) for child in node.inputs])
    return degrees.get(root, 0)


def _of_result(node: Op, degrees: list[float]) -> float:
    name = node.operation.name
    if not any(degrees):
        return 0
    if name in ("mul", "dot_general"):
        return sum(degrees)
    keeps = name == "convert_element_type" and node.dtype.kind == "f"
    if name in _LINEAR or keeps or (name == "select_n" and not degrees[0]):
        return max(degrees)
    return degrees[0] if name in ("div", "gather", "dynamic_slice", "take") and not any(degrees[1:]) else inf
