"""Laplace likelihoods, whose kink would jam Newton's method."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

KINKED = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
# The kink is rounded over this many scales, which changes only a row that lies on it, and by no more than this.
ROUNDING = 1e-7


def log_prob(distribution: Any, value: Any) -> Any:
    """The log-density, with the curvature of its quadratic bound: Newton's step is then reweighted least squares."""
    if type(distribution) is dist.Laplace:
        loc, left, right = distribution.loc, distribution.scale, distribution.scale
    else:
        asymmetric = getattr(distribution, "_ald", distribution)
        loc, left, right = asymmetric.loc, asymmetric.left_scale, asymmetric.right_scale
    half = (value - loc) / 2
    return -_size(half / left + half / right) - (half / right - half / left) - jnp.log(left + right)


@jax.custom_jvp
def _size(u: Any) -> Any:
    return jnp.sqrt(u**2 + ROUNDING**2)


_size.defjvp(lambda u, du: (_size(*u), du[0] * u[0] / jax.lax.stop_gradient(_size(*u))))
