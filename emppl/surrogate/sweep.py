"""The E-step as compiled code: one loop over the blocks of a part."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emppl.families.base import IMPOSSIBLE
from emppl.graph import host
from emppl.surrogate import chains
from emppl.surrogate.compiling import compiled
from emppl.surrogate.elimination import Elimination
from emppl.surrogate.expressions import Inputs
from emppl.surrogate.parts import Plan
from emppl.surrogate.space import Coordinates
from emppl.surrogate.tables import Draw, Max, Sum, Table, tempered
from emppl.surrogate.terms import Term


class Guide(NamedTuple):
    """A change to the posterior: the model's tables times `temperature`, plus a table on each variable, in blocks."""

    temperature: Any
    tilts: Sequence[Any]
    key: Any = None


class Detail(NamedTuple):
    """Results for each row, in blocks. `posteriors` are by variable, or by term where those are asked for."""

    log_likelihood: Any
    posteriors: Sequence[Any]


class Sweep(NamedTuple):
    """The results of a pass. The log-likelihood is NaN if the pass must be repeated with more care."""

    log_likelihood: Any
    totals: Any
    references: Any
    detail: Detail | None


@lru_cache(maxsize=128)
def compiled_sweep(coordinates: Coordinates, plan: Plan, care: int, mode: str) -> Callable[..., Sweep]:
    """The pass for a part.

    The `mode` "totals" gives statistics alone and "guided" adds detail. "max" and "draw" give detail alone, for the
    posterior's mode and a draw from it; "terms" gives each term's joint posterior.
    """

    def sweep(points: Any, span: Any, data: Any, guide: Guide | None) -> Sweep:
        cells, constants, (fields, weight) = data
        anchor, trial = (coordinates.values(coordinates.raws(x, cells), cells) for x in points)
        prepared = [
            term.prepare(Inputs(anchor, own), Inputs(trial, own), direct=care > chains.PIECES)
            for term, own in zip(plan.terms, constants, strict=True)
        ]

        def block(number: Any) -> Any:
            own_fields, own_weight, tilts = jax.tree.map(
                lambda array: array[number], (fields, weight, guide.tilts if guide else None)
            )
            inputs = [Inputs(anchor, own, own_fields) for own in constants]
            own_guide = guide and Guide(
                guide.temperature, tilts, None if guide.key is None else jax.random.fold_in(guide.key, number)
            )
            return _block(plan, prepared, inputs, own_weight.astype(float), own_guide, care, mode)

        (log_likelihood, totals), detail = _loop(block, len(weight), span)
        references = None
        if totals is not None:
            references = [term.reference(own) for term, own in zip(plan.terms, prepared, strict=True)]
            for term, own, total in zip(plan.terms, prepared, totals, strict=True):
                log_likelihood = jnp.where(term.trusted(own, total), log_likelihood, jnp.nan)
        return Sweep(log_likelihood, totals, references, detail)

    return compiled(sweep, heavy=care == chains.PIECES)


def _loop(block: Callable[[Any], Any], count: int, span: Any) -> Any:
    """Add up the first result of `block` over a span of blocks, and stack the second."""
    if count == 1:
        total, detail = block(0)
        return total, jax.tree.map(lambda array: array[None], detail)
    # As one call, the block is traced once for its shapes and for the loop.
    block = jax.jit(block, inline=True)

    def add(number: Any, carry: Any) -> Any:
        total, detail = block(number)
        return jax.tree.map(jnp.add, carry[0], total), jax.tree.map(
            lambda all_, one: all_.at[number].set(one), carry[1], detail
        )

    total, detail = jax.eval_shape(block, span[0])
    zeros = jax.tree.map(jnp.zeros_like, total), jax.tree.map(lambda kind: jnp.zeros((count, *kind.shape)), detail)
    return jax.lax.fori_loop(span[0], span[1], add, zeros)


def _block(
    plan: Plan, prepared: Any, inputs: Sequence[Inputs], weight: Any, guide: Guide | None, care: int, mode: str
) -> Any:
    terms = list(zip(plan.terms, prepared, inputs, strict=True))
    arrays = [term.table(own, given) for term, own, given in terms]
    if mode == "guided" and guide:
        arrays = [tempered(array, guide.temperature) for array in arrays]
    algebra = Draw(plan.sizes, guide.key) if mode == "draw" and guide else (Max if mode == "max" else Sum)(plan.sizes)
    tilts: Any = None
    if mode == "terms":
        tilts = [jnp.zeros((*algebra.shape(_scope(t)), *t.extent[: t.depth], len(weight))) for t in plan.terms]
    elif mode != "totals":
        tilts = [jnp.zeros((plan.sizes[v], *widths, len(weight))) for v, widths in plan.widths.items()]
        tilts = list(guide.tilts) if guide and guide.tilts else tilts

    def total(arrays: Sequence[Any], tilts: Any) -> Any:
        tables = [_finished(term, array, given) for (term, _, given), array in zip(terms, arrays, strict=True)]
        if mode == "terms":
            tables = [
                algebra.join([table, Table(_scope(t), tilt)])
                for table, t, tilt in zip(tables, plan.terms, tilts, strict=True)
            ]
        unary = _unary(plan, inputs[0].fields, None if mode == "terms" else tilts)
        return jnp.broadcast_to(
            Elimination(algebra, plan.names, tables, unary, inputs[0].fields, care).total(plan.root), weight.shape
        )

    rows, pull = jax.vjp(total, arrays, tilts)
    gathers = mode in ("totals", "guided")
    posteriors, marginals = pull(weight if gathers else jnp.ones_like(weight))
    log_likelihood = jnp.where(weight > 0, weight * rows, 0.0).sum()
    if any(tier.links for tier in plan.root.descend()):
        # A chain that was not exact says so through its gradient.
        log_likelihood += 0 * sum(posterior.sum() for posterior in posteriors if posterior.size <= 2**16)
    totals = (
        [term.totals(own, given, p) for (term, own, given), p in zip(terms, posteriors, strict=True)]
        if gathers
        else None
    )
    return (log_likelihood, totals), None if mode == "totals" else Detail(rows, marginals)


def _scope(term: Term) -> tuple[tuple[int, int], ...]:
    return tuple(sorted({*term.scope, *term.gate_scope}))


def _finished(term: Term, array: Any, inputs: Inputs) -> Table:
    """A term's table with its base measure, where its gate is open."""
    if term.base is not None:
        array = array + inputs.fields[term.base.position]
    table = Table(term.scope, array, term.mask(inputs))
    if term.gate is None:
        return table
    gate = term.gate(inputs, len(term.gate_scope), len(term.extent) + 1)
    gate = gate.reshape(gate.shape[: len(term.gate_scope) + term.depth] + gate.shape[-1:])
    return Table(
        _scope(term), jnp.where(Table(term.gate_scope, gate).over(_scope(term)), table.over(_scope(term)), 0.0)
    )


def _unary(plan: Plan, fields: Sequence[Any], tilts: Sequence[Any] | None) -> dict[int, Table]:
    tables = {}
    for variable, position in enumerate(plan.evidence):
        array = None if tilts is None else tilts[variable]
        if position is not None:
            known = fields[position]
            allowed = (known < 0) | (known == host.along(np.arange(plan.sizes[variable]), 0, known.ndim + 1))
            array = jnp.where(allowed, 0.0 if array is None else array, IMPOSSIBLE)
        if array is not None:
            tables[variable] = Table(((variable, 0),), array)
    return tables
