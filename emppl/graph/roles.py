"""Whether an unobserved continuous site is a parameter with a prior, or a latent to integrate out."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from emppl.errors import ModelError
from emppl.graph.nodes import Marker, Node, name_of, walk
from emppl.graph.records import Record, label
from emppl.graph.tracing import Trace

_SPREADS = ("scale", "scale_tril", "concentration", "concentration1", "concentration0", "rate", "log_prob")


def continuous_latents(trace: Trace, integrate: Collection[str], maximize: Collection[str]) -> dict[str, str]:
    """The continuous sites that are latents, each with the reason."""
    unknown = [record for record in trace.records if record.declaration]
    for option, names in (("integrate", integrate), ("maximize", maximize)):
        for name in set(names) - {record.name for record in unknown}:
            raise ModelError(
                f"{option}= names {name!r}, which is no unobserved continuous sample site. "
                f"Those are: {', '.join(repr(record.name) for record in unknown) or 'none'}."
            )
    for name in set(integrate).intersection(maximize):
        raise ModelError(f"Site {name!r} is in both integrate= and maximize=. Choose one.")
    reasons = {
        record.name: "integrate= names it" if record.name in integrate else _why_latent(record, trace)
        for record in unknown
        if record.name not in maximize
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _why_latent(record: Record, trace: Trace) -> str | None:
    discrete = [other for other in trace.records if other.discrete and not other.observed]
    observed = [other for other in trace.records if other.observed and not other.auxiliary]
    own = {label("value", record.number)}
    readers = [other for other in observed if _reads(other, own)]
    # Densities look up entries too: those of their own value, and the diagonal of a matrix.
    one_matrix = record.declaration is not None and record.declaration.dispersion and not record.shape
    lookers = [] if one_matrix else [other for other in trace.records if other is not record]
    indices = [index for other in lookers for index in _indices(other, own)]
    latents = {label("value", other.number) for other in discrete}
    if record.scan is not None:
        return "it sits in a scan"
    if any(_plates(record) & _plates(other) for other in discrete):
        return "it shares a plate with a discrete latent"
    if any(_one_each(record, other, bool(indices)) for other in readers):
        return "it has one value for each observation"
    if _has_estimated_spread(record, trace) and not any(_reads(index, latents) for index in indices):
        return "its spread is estimated"
    # Indexing by constants, as in beta[0], is not reading through data.
    through_data = any(not index.sources and np.prod(index.shape[:-1]) > 1 for index in indices)
    if discrete or not (through_data or any(_plates(record) & _plates(other) for other in observed)):
        return None
    if trace.declarations:
        return "the model declares its parameters with param"
    raise ModelError(
        f"Site {record.name!r} could be a random effect or a parameter with a prior: it varies with the data's groups, "
        f"and its spread is fixed. Pass integrate=[{record.name!r}] or maximize=[{record.name!r}]."
    )


def _plates(record: Record) -> set[str]:
    return {name for name, _ in record.plates}


def _markers(tree: Any) -> set[str]:
    return {source.label for node in jax.tree.leaves(tree) for source in node.sources if isinstance(source, Marker)}


def _reads(tree: Any, labels: set[str]) -> bool:
    return not labels.isdisjoint(_markers(tree.densities if isinstance(tree, Record) else tree))


def _indices(record: Record, labels: set[str]) -> Iterator[Node]:
    """The indices with which a site's density looks up values that come from the labelled ones."""
    for node in walk(jax.tree.leaves(record.densities), lambda node: not node.sources):
        if name_of(node) in ("gather", "dynamic_slice") and node.sources and _reads(node.inputs[0], labels):
            yield from node.inputs[1:]
        elif name_of(node) == "dot_general" and node.sources and _reads(node, labels):
            # Multiplying by indicators is indexing too.
            yield from (child for child in node.inputs if child.sources and not _reads(child, labels))


def _one_each(record: Record, observed: Record, indexed: bool) -> bool:
    if observed.plates:
        return _plates(observed) <= _plates(record)
    batch = observed.shape[: observed.batch_rank]
    return bool(batch) and not indexed and record.shape[: len(batch)] == batch and _is_elementwise(record, observed)


def _is_elementwise(record: Record, observed: Record) -> bool:
    """Whether the site reaches the observation without a sum, as coefficients of a design matrix would."""
    own = {label("value", record.number)}
    nodes = walk(jax.tree.leaves(observed.densities), lambda node: not node.sources)
    return not any(name_of(node) in ("dot_general", "reduce_sum") and _reads(node, own) for node in nodes)


def _has_estimated_spread(record: Record, trace: Trace) -> bool:
    """Whether the site is a non-scalar with a spread that is estimated: in its prior, or as a factor that scales it."""
    size = np.prod(record.shape + record.event_shape)
    if size == 1:
        return False
    own = label("value", record.number)
    declarations = trace.declarations + [other.declaration for other in trace.records if other.declaration]
    sizes = {label("value", d.number): np.prod(d.raw_shape) for d in declarations}
    # A spread for each entry, as in a normal-inverse-gamma prior, pools nothing.
    pooling = {name for name in sizes if name != own and sizes[name] < size}
    spreads = [density.args[name] for density in record.densities for name in _SPREADS if name in density.args]
    if _reads(spreads, pooling):
        return True
    # Standard deviations times a correlation matrix make a covariance, and neither is a non-centred effect.
    matrices = {label("value", d.number) for d in declarations if d.dispersion}
    if own in matrices:
        return False
    if record.domain == "positive":
        pooling -= matrices
    scales = {label("value", d.number) for d in declarations if d.domain != "real"}
    for node in walk(jax.tree.leaves([other.densities for other in trace.records if other is not record])):
        if name_of(node) in ("mul", "dot_general"):
            for side, other in (node.inputs, node.inputs[::-1]):
                if own in _markers(side) and not _reads(other, {own}) and _is_scale(other, pooling, scales):
                    return True
    return False


def _is_scale(node: Node, pooling: set[str], scales: set[str]) -> bool:
    positive = _reads(node, scales) or any(name_of(step) in ("exp", "custom_jvp_call") for step in walk([node]))
    return positive and bool(_markers(node)) and _markers(node) <= pooling
