"""Where a distribution lives, and its log-density elsewhere, for which NumPyro without validation gives any number."""

from copy import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from emppl.families.base import IMPOSSIBLE
from emppl.graph.inputs import numeric
from emppl.graph.records import aligned

WRAPPERS = (dist.ExpandedDistribution, dist.MaskedDistribution, dist.Independent)
_DOMAINS = {
    type(constraints.real): "real",
    type(constraints.simplex): "simplex",
    type(constraints.lower_cholesky): "cholesky",
    type(constraints.softplus_lower_cholesky): "cholesky",
    type(constraints.scaled_unit_lower_cholesky): "cholesky",
    type(constraints.positive_definite): "covariance",
}


def bounds_of(base: Any, rank: int, name: str) -> tuple[Any, Any] | None:
    """The least and greatest values of a scalar distribution with finite support."""
    if type(base.support) is type(constraints.boolean):
        limits = 0, 1
    elif isinstance(base.support, constraints.integer_interval):
        limits = base.support.lower_bound, base.support.upper_bound
    else:
        return None
    return aligned(numeric(limits[0], name), rank), aligned(numeric(limits[1], name), rank)


def domain_of(constraint: Any) -> str:
    """The name of the chart that emppl has for a constraint, or "other"."""
    constraint = _elementary(constraint)

    def equals(bound: Any, number: float) -> bool:
        return not isinstance(bound, jax.core.Tracer) and bool(np.all(np.asarray(bound) == number))

    if isinstance(constraint, constraints.greater_than) and equals(constraint.lower_bound, 0):
        return "positive"
    if isinstance(constraint, constraints.interval) and equals(constraint.lower_bound, 0):
        return "unit" if equals(constraint.upper_bound, 1) else "other"
    return _DOMAINS.get(type(constraint), "other")


def is_dispersion(constraint: Any) -> bool:
    """Whether the values are covariance or correlation matrices, or their Cholesky factors."""
    correlation = type(_elementary(constraint)) in (type(constraints.corr_cholesky), type(constraints.corr_matrix))
    return correlation or domain_of(constraint) in ("cholesky", "covariance")


def log_prob(distribution: Any, point: Any, *, inside: bool = False) -> Any:
    """The log-density, `IMPOSSIBLE` outside the support. `inside` says that the point lies in the declared one."""
    distribution = _with_checked_parts(distribution)
    if inside or isinstance(distribution, dist.Unit):
        return jnp.maximum(distribution.log_prob(point), IMPOSSIBLE)
    return _checked_log_prob(distribution, point)


def _checked_log_prob(distribution: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    support, value = distribution.support, jnp.asarray(value)
    # The support of an interval-censored distribution describes one end, and not the pair that is observed.
    if support is None or constraints.is_dependent(support) or support.event_dim != distribution.event_dim:
        return jnp.maximum(distribution.log_prob(value, *args, **kwargs), IMPOSSIBLE)
    inside = support(value)
    safe = jnp.where(aligned(inside, 0, distribution.event_dim), value, support.feasible_like(value))
    density = distribution.log_prob(safe.astype(value.dtype), *args, **kwargs)
    return jnp.where(inside, jnp.maximum(density, IMPOSSIBLE), IMPOSSIBLE)


def _with_checked_parts(distribution: Any) -> Any:
    """A copy in which the distributions that it is built from check their own supports.

    Its declared support may be too wide: a shifted exponential declares the real line. That of NumPyro's named
    distributions is exact.
    """
    if type(distribution).__module__ == dist.Normal.__module__:
        return distribution
    distribution = copy(distribution)
    vars(distribution).update({name: _checked(part) for name, part in vars(distribution).items()})
    return distribution


def _checked(part: Any) -> Any:
    if type(part) in (list, tuple):
        return type(part)(map(_checked, part))
    if not isinstance(part, dist.Distribution):
        return part
    unchecked = _with_checked_parts(part)
    if type(part) in WRAPPERS or part.event_shape or part.support is constraints.real:
        return unchecked
    checked = copy(unchecked)
    checked.log_prob = partial(_checked_log_prob, unchecked)
    return checked


def _elementary(constraint: Any) -> Any:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint
