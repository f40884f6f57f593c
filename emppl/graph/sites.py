"""A model with its data: parameters, and sites whose roles and missing cells are known."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emppl.errors import DataError, ModelError
from emppl.families.multivariate_normal import IncompleteNormal, MultivariateNormal
from emppl.graph import host, observations, roles
from emppl.graph.inputs import Arguments
from emppl.graph.nodes import Data, Free, Leaf, Marker, Node, Rewriter, Rowed, Shape, apply, reshaped
from emppl.graph.records import Declaration, Density, Record, label
from emppl.graph.tracing import Trace, trace


class Latent(Rowed):
    """The value of a site that is summed over: `size` whole numbers from `lowest` up, in each cell."""

    def __init__(self, site: "Site", lowest: int, size: int) -> None:
        super().__init__(site.record.shape, np.dtype(int))
        self.site, self.lowest, self.size = site, lowest, size


class Point(Rowed):
    """The cleaned observations at which a site's density is taken."""

    def __init__(self, data: Data) -> None:
        super().__init__(data.shape, data.dtype)
        self.data = data


class Gappy(Rowed):
    """Observed values of which some are missing. Only cells that are themselves missing or masked may read those."""

    def __init__(self, site: "Site", filled: Any, gaps: Any, shape: Shape) -> None:
        super().__init__(shape, filled.dtype)
        self.site, self.filled, self.gaps = site, Data(filled, shape), Data(gaps, shape)


@dataclass(eq=False)
class Site:
    """A sample site. Host arrays have an axis for each cell axis, and None means all ones."""

    record: Record
    role: str  # "observed", "latent" or "prior"
    value: Node = field(init=False)
    densities: tuple[Density, ...] = ()
    # Masks that depend on latents or parameters.
    gates: tuple[Node, ...] = ()
    unmasked: Any = None
    weight: Any = None
    # The observations as given, with NaN in missing cells.
    data: Any = None
    # Cells whose density counts.
    present: Any = None
    # The least and greatest code, if the support is finite.
    limits: tuple[int, int] | None = None
    # Set for latents, and for observed sites whose missing cells are summed over.
    latent: Latent | None = None

    @property
    def name(self) -> str:
        return self.record.name


@dataclass(frozen=True)
class Parameter:
    """A `param` site, or a `sample` site that is maximized over: a pytree of arrays."""

    name: str
    structure: Any
    positions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Block:
    """One array of parameters, and the node for its value. Domain "other" makes that a function of `free`."""

    name: str
    domain: str
    free: Free
    value: Node
    declared: Any
    # For domain "other": the raw values as a function of `given`, and the chart's log-Jacobian.
    given: Leaf | None = None
    inverse: Node | None = None
    log_jacobian: Node | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """Everything that one run of the model declared."""

    sites: list[Site]
    blocks: list[Block]
    parameters: list[Parameter]
    deterministic: dict[str, Any]
    arguments: Arguments


def read_model(
    model: Callable[..., Any], arguments: Arguments, integrate: Collection[str] = (), maximize: Collection[str] = ()
) -> Model:
    """Trace a model on its arguments, settle every site's role, and check the data."""
    traced = trace(model, arguments)
    for name, reason in roles.continuous_latents(traced, integrate, maximize).items():
        raise ModelError(
            f"Site {name!r} is a continuous latent, since {reason}, and emppl cannot integrate it out (integrate=). "
            f"To treat it as a parameter with a prior, pass maximize=[{name!r}]."
        )
    return _Resolver(traced).model()


class _Resolver:
    """Replaces markers by what they stand for, site by site in the model's own order."""

    def __init__(self, traced: Trace) -> None:
        self.traced = traced
        self.meanings: dict[str, Callable[[], Node]] = {}
        self.resolve = Rewriter(self._meaning)
        self.sites = [Site(record, _role(record)) for record in traced.records]
        self.declarations = sorted(
            traced.declarations + [replace(r.declaration, name=r.name) for r in traced.records if r.declaration],
            key=lambda declaration: declaration.number,
        )

    def model(self) -> Model:
        blocks = [self._declare(position, d) for position, d in enumerate(self.declarations)]
        for site in self.sites:
            self._settle(site)
        finished = [finish() for finish in blocks]
        structures = {d.name: self.traced.structures.get(d.name, jax.tree.structure(0)) for d in self.declarations}
        parameters = [
            Parameter(name, structure, tuple(i for i, block in enumerate(finished) if block.name == name))
            for name, structure in structures.items()
        ]
        if not any(site.role == "observed" for site in self.sites):
            raise ModelError("The model has no observed site. Pass the data to numpyro.sample with obs=.")
        deterministic = jax.tree.map(self.resolve, self.traced.deterministic)
        return Model(self.sites, finished, parameters, deterministic, self.traced.arguments)

    def _meaning(self, marker: Marker) -> Node:
        node = self.meanings[marker.label]()
        if node.dtype != marker.dtype:
            node = apply(lambda array: array.astype(marker.dtype), node)
        if np.prod(node.shape) < np.prod(marker.shape):
            return apply(lambda array: jnp.broadcast_to(array, marker.shape), node)
        return reshaped(node, marker.shape)

    def _declare(self, position: int, d: Declaration) -> Callable[[], Block]:
        """Give the parameter its meaning now; its bounds and its prior's mean may read sites that come later."""
        free = Free(position, d.raw_shape)
        given = Leaf(d.forward.shape, free.dtype) if d.forward else None
        self.meanings[label("raw", d.number)] = lambda: free
        self.meanings[label("given", d.number)] = lambda: given  # type: ignore[assignment,return-value]
        value = self.meanings[label("value", d.number)] = lambda: self.resolve(d.forward) if d.forward else free

        def finish() -> Block:
            declared = self.resolve(d.declared)
            known = np.full((), np.nan) if declared.sources else host.evaluate(declared)
            inverse, log_jacobian = jax.tree.map(self.resolve, (d.inverse, d.log_jacobian))
            known = np.broadcast_to(known, value().shape)
            return Block(d.name, d.domain, free, value(), known, given, inverse, log_jacobian)

        return finish

    def _settle(self, site: Site) -> None:
        record = site.record
        for mask in map(self.resolve, record.masks):
            if mask.sources:
                site.gates += (mask,)
            else:
                site.unmasked = observations.both(site.unmasked, host.evaluate(mask).astype(bool, copy=False))
        site.present = site.unmasked
        if record.scale is not None:
            site.weight = observations.weights(site.name, self._known(record.scale, site, "weights"), site.unmasked)
        seen = None
        if record.auxiliary:
            site.value = Data(np.zeros((1,) * len(record.shape)))
        elif record.value is not None:
            seen = self._observe(site)
        elif record.discrete:
            site.value = site.latent = self._latent(site)
            self.meanings[label("value", record.number)] = lambda: site.value
        else:
            site.value = self.resolve(Marker(label("value", record.number), Leaf(_whole(record), np.dtype(float))))
        site.densities = jax.tree.map(self.resolve, record.densities)
        if seen is not None:
            site.densities = tuple(_incomplete(site, density, seen) for density in site.densities)

    def _observe(self, site: Site) -> Any:
        """Clean a site's data. Returns which coordinates were seen, if some events are partly missing."""
        record, value = site.record, self.resolve(site.record.value)
        returned = label("value", record.number)
        self.meanings[returned] = self.meanings[label("point", record.number)] = lambda: site.value
        if value.sources:
            site.value = value
            return None
        data = host.full(value)
        if record.withheld is not None:
            withheld = self._known(record.withheld, site, "obs_mask")
            data = np.where(withheld.reshape(withheld.shape + (1,) * len(record.event_shape)), np.nan, data)
        bounds = jax.tree.map(self.resolve, record.bounds)
        limits = None if bounds is None or bounds[0].sources or bounds[1].sources else [*map(host.evaluate, bounds)]
        site.limits = limits and (int(np.nanmin(limits[0])), int(np.nanmax(limits[1])))  # type: ignore[assignment]
        clean = observations.clean(record, data, site.unmasked, limits)
        site.data, site.present, site.value = data, clean.present, Point(Data(clean.filled, clean.filled.shape))
        if clean.gaps is None:
            self.meanings[returned] = lambda: value
        elif returned in self._read_markers and limits is not None and data.shape == record.shape:
            site.value = site.latent = self._latent(site)
            site.present = site.unmasked
        else:
            gappy = Gappy(site, clean.filled, clean.gaps, clean.filled.shape)
            self.meanings[returned] = lambda: gappy
        return clean.seen

    @cached_property
    def _read_markers(self) -> set[str]:
        nodes = jax.tree.leaves([(r.densities, r.masks, r.value, r.bounds) for r in self.traced.records])
        return {source.label for node in nodes for source in node.sources}

    def _latent(self, site: Site) -> Latent:
        if site.record.bounds is None:
            raise ModelError(
                f"Site {site.name!r} is a discrete latent with unbounded or vector-valued support, which emppl cannot "
                "enumerate. Use a Categorical over a finite range of values."
            )
        lower, upper = (self._known(bound, site, "support") for bound in site.record.bounds)
        return Latent(site, int(np.nanmin(lower)), int(np.nanmax(upper) - np.nanmin(lower)) + 1)

    def _known(self, node: Node, site: Site, what: str) -> Any:
        resolved = self.resolve(node)
        if resolved.sources:
            raise ModelError(f"Site {site.name!r}: its {what} must come from the data alone, not from other sites.")
        return host.evaluate(resolved)


def _role(record: Record) -> str:
    return "observed" if record.observed else "latent" if record.discrete else "prior"


def _whole(record: Record) -> Shape:
    return record.shape + record.event_shape


def _incomplete(site: Site, density: Density, seen: Any) -> Density:
    if not isinstance(density.family, MultivariateNormal):
        row = observations.first_row(site.record, (seen.any(-1) & ~seen.all(-1)))
        raise DataError(
            f"Site {site.name!r}, row {row}: only some coordinates are missing, which emppl can marginalize for a "
            "MultivariateNormal only. Mark the whole row as missing, or model the coordinates one by one."
        )
    return replace(density, args=density.args | {"seen": Data(seen)}, family=IncompleteNormal(density.family.size))
