"""Taking NumPyro distributions apart: wrappers, supports, families and mixtures."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from emppl.families import family_of
from emppl.families.base import IMPOSSIBLE
from emppl.graph import kinks
from emppl.graph.inputs import numeric
from emppl.graph.records import Declaration, Density, aligned, mark

_WRAPPERS = (dist.ExpandedDistribution, dist.MaskedDistribution, dist.Independent)
_ZERO_INFLATED = (dist.ZeroInflatedProbs, dist.ZeroInflatedLogits, dist.ZeroInflatedPoisson)
_DOMAINS = {
    type(constraints.real): "real",
    type(constraints.simplex): "simplex",
    type(constraints.lower_cholesky): "cholesky",
    type(constraints.softplus_lower_cholesky): "cholesky",
    type(constraints.scaled_unit_lower_cholesky): "cholesky",
    type(constraints.positive_definite): "covariance",
}


def unwrap(distribution: Any) -> tuple[Any, list[Any]]:
    """The distribution under its wrappers, and their masks, shaped to broadcast against its cells."""
    masks = []
    while type(distribution) in _WRAPPERS:
        if type(distribution) is dist.MaskedDistribution:
            masks.append((distribution._mask, distribution.event_dim))
        distribution = distribution.base_dist
    return distribution, [aligned(numeric(mask, "mask"), 0, rank - distribution.event_dim) for mask, rank in masks]


def density_of(base: Any, point: Any, rank: int, name: str, *, observed: bool) -> Density:
    """The density of an unwrapped distribution at `point`, over `rank` cell axes."""
    family = family_of(base)
    if family is not None:
        args = {key: aligned(numeric(getattr(base, key), name), rank + n) for key, n in family.ranks.items()}
        return Density({key: a if key in family.known else a.astype(float) for key, a in args.items()}, family=family)
    args = {"log_prob": _log_prob(base, point) if observed else jnp.maximum(base.log_prob(point), IMPOSSIBLE)}
    if observed and not base.support.is_discrete and (mean := mean_of(base)) is not None:
        args["mean"] = aligned(jnp.asarray(mean, float), rank + base.event_dim)
    if observed and "scale" in base.arg_constraints and not base.event_shape:
        args["scale"] = aligned(numeric(base.scale, name), rank)
    return Density(args | {"log_prob": aligned(args["log_prob"], rank)}, kinked=observed and type(base) in kinks.KINKED)


def mean_of(distribution: Any) -> Any:
    """The mean, if NumPyro knows it."""
    try:
        return distribution.mean
    except NotImplementedError:
        return None


def bounds_of(base: Any, rank: int, name: str) -> tuple[Any, Any] | None:
    """The least and greatest values of a scalar distribution with finite support."""
    if type(base.support) is type(constraints.boolean):
        limits = 0, 1
    elif isinstance(base.support, constraints.integer_interval):
        limits = base.support.lower_bound, base.support.upper_bound
    else:
        return None
    return aligned(numeric(limits[0], name), rank), aligned(numeric(limits[1], name), rank)


def selector_of(base: Any) -> Any:
    """The distribution of the hidden component, for a mixture or a zero-inflated distribution."""
    if type(base) in (dist.MixtureSameFamily, dist.MixtureGeneral):
        return base.mixing_distribution
    if type(base) is dist.ZeroInflatedLogits:
        return dist.BernoulliLogits(base.gate_logits)
    return dist.BernoulliProbs(base.gate) if type(base) in _ZERO_INFLATED else None


def component_densities(base: Any, component: Any, point: Any, name: str) -> tuple[list[Density], int]:
    """A mixture's densities given its `component`, and how many of its event axes they turn into cells."""
    same = type(base) is dist.MixtureSameFamily
    if type(base) in _ZERO_INFLATED:
        members = [base.base_dist]
    else:
        members = [base.component_distribution] if same else list(base.component_distributions)
    bases, masks = zip(*map(unwrap, members), strict=True)
    if any(masks) or len({member.event_dim for member in bases}) > 1:
        bases = tuple(members)
    extra, axis = base.event_dim - bases[0].event_dim, component.ndim
    rank = axis + extra
    if same:
        spread = jnp.expand_dims(aligned(point, axis + base.event_dim), axis)
        density = density_of(bases[0], spread, rank + 1, name, observed=True)
        return [jax.tree.map(lambda array: _choose(array, component), density)], extra
    densities = [density_of(member, point, rank, name, observed=True) for member in bases]
    if type(base) in _ZERO_INFLATED:
        densities.append(Density({"log_prob": aligned(jnp.where(point == 0, 0.0, IMPOSSIBLE), rank)}))
    return [replace(d, gate=aligned(component == k, rank, extra)) for k, d in enumerate(densities)], extra


def declare(anchor: Any, name: str, number: int, constraint: Any, declared: Any, value: Any) -> Declaration:
    """Describe the parameters that the marked `value` stands for."""
    domain = domain_of(constraint)
    if domain != "other":
        return Declaration(declared, name, number, domain, value.shape)
    chart = dist.biject_to(constraint)
    raw = mark(anchor, "raw", number, jax.ShapeDtypeStruct(chart.inverse_shape(value.shape), np.dtype(float)))
    forward = jnp.broadcast_to(chart(raw), value.shape)
    log_jacobian = chart.log_abs_det_jacobian(raw, forward)
    given = mark(anchor, "given", number, jax.ShapeDtypeStruct(value.shape, np.dtype(float)))
    return Declaration(declared, name, number, domain, raw.shape, forward, chart.inv(given), log_jacobian)


def domain_of(constraint: Any) -> str:
    """The name of the chart that emppl has for a constraint, or "other"."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint

    def equals(bound: Any, number: float) -> bool:
        return not isinstance(bound, jax.core.Tracer) and bool(np.all(np.asarray(bound) == number))

    if isinstance(constraint, constraints.greater_than) and equals(constraint.lower_bound, 0):
        return "positive"
    if isinstance(constraint, constraints.interval) and equals(constraint.lower_bound, 0):
        return "unit" if equals(constraint.upper_bound, 1) else "other"
    return _DOMAINS.get(type(constraint), "other")


def _log_prob(distribution: Any, point: Any) -> Any:
    """The log-density, `IMPOSSIBLE` outside the support, where NumPyro without validation gives any number."""
    if type(distribution) in kinks.KINKED:
        return kinks.log_prob(distribution, point)
    if isinstance(distribution, dist.Unit) or constraints.is_dependent(distribution.support):
        return jnp.maximum(distribution.log_prob(point), IMPOSSIBLE)
    inside = distribution.support(point)
    safe = jnp.where(aligned(inside, 0, distribution.event_dim), point, distribution.support.feasible_like(point))
    return jnp.where(inside, jnp.maximum(distribution.log_prob(safe.astype(point.dtype)), IMPOSSIBLE), IMPOSSIBLE)


def _choose(array: Any, component: Any) -> Any:
    """Index the axis that follows those of `component`."""
    axis = component.ndim
    if array.shape[axis] == 1:
        return array.squeeze(axis)
    return jnp.take_along_axis(array, aligned(component, array.ndim, array.ndim - axis), axis).squeeze(axis)
