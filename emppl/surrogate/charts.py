"""Maps between constrained parameters and raw, unconstrained arrays of the same shape. They run in NumPy or JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from emppl.families.linalg import cholesky

# The raw value of an exact 0: its exponential underflows.
ZERO = -800.0


def namespace(array: Any) -> Any:
    """JAX for a JAX array, else NumPy."""
    return jnp if isinstance(array, jax.Array) else np


def _log(value: Any) -> Any:
    xp = namespace(value)
    return xp.where(value == 0, ZERO, xp.log(xp.where(value == 0, 1.0, value)))


class Chart:
    """The identity, for real values."""

    # How many trailing axes are constrained together.
    rank = 0
    requirement = "finite"

    def forward(self, raw: Any, held: Any = None, values: Any = None) -> Any:
        """The constrained value, with `values` in the cells that are `held`."""
        value = self._forward(raw)
        return value if held is None else namespace(raw).where(held, values, value)

    def _forward(self, raw: Any) -> Any:
        return raw

    def inverse(self, value: Any) -> Any:
        """The raw array; NaN or infinite where the value is infeasible."""
        return value

    def project(self, value: Any, margin: float, held: Any = None, values: Any = None) -> Any:
        """The nearest value that lies `margin` inside the constraint, with `values` in the cells that are `held`."""
        projected = self._project(value, margin)
        return projected if held is None else np.where(held, values, projected)

    def _project(self, value: Any, margin: float) -> Any:
        return value

    def used(self, shape: tuple[int, ...]) -> Any:
        """Which raw cells matter."""
        return np.ones(shape, bool)

    def logarithmic(self, shape: tuple[int, ...]) -> Any:
        """Which raw cells are logarithms or log-odds."""
        return np.zeros(shape, bool)


class Positive(Chart):
    """The logarithm."""

    requirement = "finite and not negative"

    def _forward(self, raw: Any) -> Any:
        return namespace(raw).exp(raw)

    def inverse(self, value: Any) -> Any:
        return _log(value)

    def _project(self, value: Any, margin: float) -> Any:
        return np.maximum(value, margin)

    def logarithmic(self, shape: tuple[int, ...]) -> Any:
        return np.ones(shape, bool)


class Unit(Positive):
    """The log-odds."""

    requirement = "between 0 and 1"

    def _forward(self, raw: Any) -> Any:
        return jax.nn.sigmoid(raw) if isinstance(raw, jax.Array) else scipy.special.expit(raw)

    def inverse(self, value: Any) -> Any:
        return _log(value) - _log(1 - value)

    def _project(self, value: Any, margin: float) -> Any:
        return np.clip(value, margin, 1 - margin)


class Simplex(Positive):
    """Softmax coordinates, one for each entry, so that any can be 0. Free entries share what held ones leave."""

    rank = 1
    requirement = "probabilities that sum to 1 along the last axis"

    def forward(self, raw: Any, held: Any = None, values: Any = None) -> Any:
        xp = namespace(raw)
        raw = raw if held is None else xp.where(held, 4 * ZERO, raw)
        top = raw.max(-1, keepdims=True)
        shares = xp.exp(raw - (top if xp is np else jax.lax.stop_gradient(top)))
        shares = shares / shares.sum(-1, keepdims=True)
        if held is None:
            return shares
        return xp.where(held, values, shares * xp.maximum(1 - xp.where(held, values, 0).sum(-1, keepdims=True), 0))

    def inverse(self, value: Any) -> Any:
        return np.where(np.abs(value.sum(-1, keepdims=True) - 1) < 1e-5, _log(value), np.nan)

    def project(self, value: Any, margin: float, held: Any = None, values: Any = None) -> Any:
        """By sorting (Held, Wolfe and Crowder, 1974)."""
        held, values = (np.zeros(value.shape, bool), 0.0) if held is None else (held, values)
        room = 1 - np.where(held, values, margin).sum(-1, keepdims=True)
        excess = np.where(held, -1e300, value - margin)
        levels = (-np.sort(-excess).cumsum(-1) - room) / np.arange(1, value.shape[-1] + 1)
        return np.where(held, values, np.maximum(excess - levels.max(-1, keepdims=True), 0) + margin)


class Cholesky(Chart):
    """The log of the diagonal, and below it each entry as a multiple of its row's diagonal, which has no units."""

    rank = 2
    requirement = "lower triangular with a positive diagonal"

    def _forward(self, raw: Any) -> Any:
        xp, eye = namespace(raw), np.eye(raw.shape[-1])
        return xp.exp((raw * eye).sum(-1, keepdims=True)) * (raw * np.tri(len(eye), k=-1) + eye)

    def inverse(self, value: Any) -> Any:
        xp, eye = namespace(value), np.eye(value.shape[-1], dtype=bool)
        diagonal = xp.where(eye, value, 0).sum(-1, keepdims=True)
        raw = xp.where(eye, xp.log(diagonal), value / diagonal)
        return xp.where(np.tri(len(eye), dtype=bool) | (value == 0), raw, np.nan)

    def _project(self, value: Any, margin: float) -> Any:
        return np.where(np.eye(value.shape[-1], dtype=bool), np.maximum(value, margin), np.tril(value))

    def used(self, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(np.tri(shape[-1], dtype=bool), shape)

    def logarithmic(self, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(np.eye(shape[-1], dtype=bool), shape)


class Covariance(Cholesky):
    """The chart of the Cholesky factor."""

    requirement = "symmetric and positive definite"

    def _forward(self, raw: Any) -> Any:
        factor = super()._forward(raw)
        return factor @ factor.mT

    def inverse(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return super().inverse(cholesky(value))
        try:
            symmetric = np.allclose(value, value.mT, rtol=1e-5, atol=1e-8 * np.abs(value).max())
            return super().inverse(np.linalg.cholesky(value)) if symmetric else value * np.nan
        except np.linalg.LinAlgError:
            return value * np.nan

    def _project(self, value: Any, margin: float) -> Any:
        spectrum, basis = np.linalg.eigh((value + value.mT) / 2)
        floor = margin * np.maximum(spectrum.max(-1, keepdims=True), 1)
        return (basis * np.maximum(spectrum, floor)[..., None, :]) @ basis.mT


# Any other constraint is part of the model's expression, so its chart here is the identity.
CHARTS: dict[str, Chart] = {
    "real": Chart(),
    "other": Chart(),
    "positive": Positive(),
    "unit": Unit(),
    "simplex": Simplex(),
    "cholesky": Cholesky(),
    "covariance": Covariance(),
}
