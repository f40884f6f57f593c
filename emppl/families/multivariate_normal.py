"""The multivariate normal family, with or without missing coordinates."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from emppl.families.base import EPS, Arguments, Array, Family, Form, Statistics, Update, register
from emppl.families.linalg import diagonal, invert_triangle
from emppl.families.normal import LOG_ROOT_TWO_PI, least_variance, squared_deviations


def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def _apply(matrix: Array, column: Array) -> Array:
    return (matrix * column[..., None, :]).sum(-1)


@register(dist.MultivariateNormal)
@dataclass(frozen=True)
class MultivariateNormal(Family):
    """Features: ``x - centre``, then the upper triangle of its outer product."""

    size: int

    value_rank: ClassVar[int] = 1
    centred: ClassVar[bool] = True
    gaussian: ClassVar[bool] = True

    @classmethod
    def of(cls, distribution: Any) -> Self:
        return cls(distribution.event_shape[0])

    @property
    def ranks(self) -> dict[str, int]:
        return {"loc": 1, "scale_tril": 2}

    def features(self, data: Arguments, centre: Array) -> Array:
        deviation = data["value"] - centre
        # With a 1 in front, all the features are products of two entries, and one loop writes them.
        extended = jax.lax.optimization_barrier(jnp.concatenate([jnp.ones_like(deviation[:1]), deviation]))
        rows, columns = np.triu_indices(self.size + 1)
        return extended[rows[1:]] * extended[columns[1:]]

    def natural(self, args: Arguments, centre: Array) -> tuple[Array, Array]:
        whitener = invert_triangle(args["scale_tril"])
        white = _apply(whitener, args["loc"] - centre)
        linear = _apply(whitener.mT, white)
        quadratic = self.pack((whitener.mT @ whitener) * (np.eye(self.size) / 2 - 1))
        constant = -0.5 * (white**2).sum(-1) - self._log_normalizer(args["scale_tril"])
        quadratic = jnp.broadcast_to(quadratic, linear.shape[:-1] + quadratic.shape[-1:])
        return constant, jnp.concatenate([linear, quadratic], axis=-1)

    def score(self, eta: Array, args: Arguments, centre: Array) -> Array:
        deviation = args["value"] - centre
        return deviation @ (eta[: self.size] + self._quadratic_form(eta) @ deviation)

    def log_kernel(self, args: Arguments) -> Array:
        white = invert_triangle(args["scale_tril"]) @ (args["value"] - args["loc"])
        return -0.5 * (white**2).sum() - self._log_normalizer(args["scale_tril"])

    def centre(self, args: Arguments) -> Array:
        return args["loc"]

    def recentred(self, count: Array, sums: Array, offset: Array) -> Array:
        first, moved = sums[..., : self.size], count[..., None] * offset
        cross = _outer(first + moved / 2, offset)
        return sums + np.concatenate([moved, self.pack(cross + cross.mT)], axis=-1)

    def shared_centre(self, rows: Array) -> Array:
        return np.median(rows, axis=0)

    def updates(self) -> tuple[Update, ...]:
        return (
            Update("loc", Form.LOCATION, lambda args: args["loc"], self._location, self._signature),
            Update("scale_tril", Form.RATE, self._log_precisions, self._precisions),
            Update("scale_tril", Form.COVARIANCE, self._covariance, self._scatter),
            Update("value", Form.LOCATION, lambda args: args["value"], None),
        )

    def mean(self, args: Arguments) -> Array:
        return args["loc"]

    def variances(self, args: Arguments) -> Array:
        """Of each coordinate given those before it."""
        return diagonal(args["scale_tril"]) ** 2

    def collapsed(self, args: Arguments, resolution: Array) -> Array:
        marginal = (args["scale_tril"] ** 2).sum(-1)
        floor = self._ridge * marginal + least_variance(args["loc"], resolution)
        return (self.variances(args) < 100 * floor).any(-1)

    def pack(self, matrix: Array) -> Array:
        """The upper triangle, in the order of the features."""
        rows, columns = np.triu_indices(self.size)
        return matrix.reshape(*matrix.shape[:-2], -1)[..., rows * self.size + columns]

    def _unpack(self, packed: Array) -> Array:
        positions = np.zeros((self.size, self.size), int)
        positions[np.triu_indices(self.size)] = np.arange(packed.shape[-1])
        return packed[..., np.maximum(positions, positions.T)]

    def _quadratic_form(self, eta: Array) -> Array:
        return self._unpack(eta[self.size :]) * ((1 + np.eye(self.size)) / 2)

    def _log_normalizer(self, scale_tril: Array) -> Array:
        return jnp.log(diagonal(scale_tril)).sum(-1) + self.size * LOG_ROOT_TWO_PI

    @property
    def _ridge(self) -> float:
        """The relative rounding error of a Cholesky factorization."""
        return 2 * self.size * EPS

    @staticmethod
    def _covariance(args: Arguments) -> Array:
        return args["scale_tril"] @ args["scale_tril"].mT

    def _location(self, args: Arguments, stats: Statistics) -> tuple[Array, Array]:
        count = stats.count[..., None]
        return count, stats.sums[..., : self.size] - count * (args["loc"] - stats.centre)

    def _signature(self, args: Arguments) -> Array:
        """A plain average is the update only where whole mean vectors share one covariance."""
        mixing = np.sqrt(np.arange(2.0, self.size + 2))
        whole = (args["loc"] * mixing).sum(-1) + (_apply(args["scale_tril"], mixing) * mixing).sum(-1)
        return whole[..., None] + mixing

    def _log_precisions(self, args: Arguments) -> Array:
        correlated = (jnp.tril(args["scale_tril"], -1) != 0).any((-1, -2))
        return jnp.where(correlated[..., None], jnp.nan, -2 * jnp.log(diagonal(args["scale_tril"])))

    def _precisions(self, args: Arguments, stats: Statistics) -> tuple[Array, Array]:
        count, second = stats.count[..., None], diagonal(self._unpack(stats.sums[..., self.size :]))
        floor, offset = least_variance(args["loc"], stats.resolution), args["loc"] - stats.centre
        return count / 2, squared_deviations(count, stats.sums[..., : self.size], second, offset, floor) / 2

    def _scatter(self, args: Arguments, stats: Statistics) -> tuple[Array, Array]:
        count, offset = stats.count[..., None], args["loc"] - stats.centre
        second = self._unpack(stats.sums[..., self.size :])
        cross = _outer(stats.sums[..., : self.size] - count * offset / 2, offset)
        floor = self._ridge * diagonal(second) + count * least_variance(args["loc"], stats.resolution)
        return stats.count, second - cross - cross.mT + floor[..., None] * np.eye(self.size)


@dataclass(frozen=True)
class IncompleteNormal(MultivariateNormal):
    """A multivariate normal of which only the coordinates marked in the argument "seen" are observed."""

    known: ClassVar[tuple[str, ...]] = ("seen",)

    @property
    def tabulated(self) -> bool:
        return False

    def log_kernel(self, args: Arguments) -> Array:
        return self._condition(args)[0]

    def score(self, eta: Array, args: Arguments, centre: Array) -> Array:
        """Its expectation over the missing coordinates."""
        (_, mean, covariance), unseen = self._condition(args), ~args["seen"]
        leftover = jnp.where(_outer(unseen, unseen), covariance, 0.0)
        completed = {"value": jnp.where(unseen, mean, args["value"])}
        return super().score(eta, completed, centre) + (self._quadratic_form(eta) * leftover).sum()

    def mean(self, args: Arguments) -> Array:
        return jnp.where(args["seen"], args["value"], self._condition(args)[1])

    def _condition(self, args: Arguments) -> tuple[Array, Array, Array]:
        """The log-density of what is seen, and the mean and covariance given it.

        Conditioning on one coordinate at a time vectorizes over rows, where a factorization of each would not.
        """
        at = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

        def observe(state: Any, coordinate: Any) -> tuple[Any, Array]:
            (mean, covariance, row), (position, value, seen) = state, coordinate
            variance, error = jnp.where(seen, at(row, position), 1.0), jnp.where(seen, value - at(mean, position), 0.0)
            gain = row * (seen / variance)
            log_density = -0.5 * (error**2 / variance + jnp.log(variance)) - seen * LOG_ROOT_TWO_PI
            # Handing the next row on lets the matrix be updated in place.
            covariance = covariance - _outer(gain, row)
            return (mean + gain * error, covariance, at(covariance, position + 1)), log_density

        whole, coordinates = self._covariance(args), (np.arange(self.size), args["value"], args["seen"])
        (mean, covariance, _), each = jax.lax.scan(observe, (args["loc"], whole, whole[0]), coordinates)
        return each.sum(), mean, covariance
