"""Logarithms that vectorize. JAX 0.10 calls the C library for each entry, which costs three times as much."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The bits of sqrt(1/2). Mantissas are taken between it and its double, where the series converges fastest.
_LOWEST_MANTISSA = 0x3FE6A09E667F3BCD
# Fewer entries are not worth the longer compilation.
_MANY = 32


@jax.custom_jvp
def _series(x: Any) -> Any:
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _LOWEST_MANTISSA) >> 52
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series: Any = 2 / 21
    for power in range(19, 0, -2):
        series = series * square + 2 / power
    # That is 2 atanh(ratio). Adding 0 * x keeps a NaN.
    return exponent.astype(jnp.int32) * np.log(2) + ratio * series + 0 * x


_series.defjvp(lambda primals, tangents: (_series(*primals), tangents[0] / primals[0]))


def log_of_positive(x: Any) -> Any:
    """``log x`` to rounding, for finite ``x`` above 1e-307."""
    return _series(x) if x.size >= _MANY else jnp.log(x)


@jax.custom_jvp
def log_sigmoid(x: Any) -> Any:
    """``log sigmoid(x)``, to within 1e-16."""
    return jnp.minimum(x, 0) - _series(1 + jnp.exp(-jnp.abs(x)))


log_sigmoid.defjvp(lambda primals, tangents: (log_sigmoid(*primals), tangents[0] * jax.nn.sigmoid(-primals[0])))
