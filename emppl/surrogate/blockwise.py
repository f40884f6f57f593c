"""What coordinate-wise and proximal methods ask of a derived bound: one block's minimizer, and its kinks."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from emppl.errors import ModelError
from emppl.graph.nodes import Free, name_of, walk
from emppl.protocol import Vector
from emppl.surrogate.bound import ModelBound, NumericalBound
from emppl.surrogate.compiling import call
from emppl.surrogate.expectation import HEADER, compiled_assessment

if TYPE_CHECKING:
    from emppl.surrogate.derived import ModelSurrogate

# So near 0 that every smooth term is as it is at 0, while its square is still a number.
_HAIR = 1e-100


def minimize_block(bound: ModelBound, y: Vector, position: int) -> Vector:
    """``y`` with the block at `position` moved to the bound's minimizer, given the others."""
    surrogate, updates = bound.surrogate, bound.surrogate.updates
    for rule, maps in zip(updates.rules, updates.maps, strict=True):
        if rule.block == position:
            assess = compiled_assessment(surrogate.expectation, (rule,))
            return np.array(call(assess, y, surrogate.data, [maps], bound.local.totals))[HEADER + len(y) :]
    if position not in updates.numerical:
        return y
    assert isinstance(bound, NumericalBound)
    return bound.minimize_in(y, surrogate.space.coordinates.of([position]))


def has_kinks(surrogate: "ModelSurrogate") -> bool:
    """Whether a prior or a factor is a penalty on absolute values. Costs nothing unless one of them takes any."""
    nodes = walk(node for factor in surrogate.graph.loose for node in factor.args.values())
    if not any(name_of(node) == "abs" and node.reads(Free) for node in nodes):
        return False
    with surrogate.uncounted(), suppress(ModelError):
        return bool(kinks(surrogate.at(surrogate.space.generic())).any())
    return False


def kinks(bound: ModelBound) -> Vector:
    """Each coordinate's ``c`` in the terms ``c |x|`` of priors and factors: half of its gradient's jump across 0."""
    surrogate, expectation = bound.surrogate, bound.surrogate.expectation
    terms = [expectation.terms[number] for number in (*expectation.priors, *expectation.penalties)]
    readers = {block: term.site for term in terms if term.family is None for _, own in term.reads for block in own}
    found = np.zeros_like(bound.x)
    for position, site in readers.items():
        block, cells = surrogate.space.blocks[position], surrogate.space.coordinates.slices[position]
        if block.domain != "real":
            continue
        ramp = _HAIR * np.arange(1.0, cells.stop - cells.start + 1)
        points = np.tile(bound.x, (3, 1))
        points[:, cells] = ramp, -ramp, ramp[::-1]
        right, left, reordered = (bound.local.evaluate(point)[1][cells] for point in points)
        rounding = 1e-11 * (np.abs(right) + np.abs(left)) + np.sqrt(_HAIR)
        # The slope of a kink that ties cells together, as a norm or a difference does, changes with their order.
        if (np.abs(right - reordered) > rounding).any() or (left - right > rounding).any():
            raise ModelError(
                f"Site {site!r} is not smooth in {block.name!r}, and is no penalty on its cells' absolute values. "
                f"Take it out of the model, and pass its prox as Proximal({{{block.name!r}: penalty}})."
            )
        found[cells] = np.where(right - left > rounding, (right - left) / 2, 0.0)
    return found
