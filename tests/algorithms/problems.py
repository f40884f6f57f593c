"""Majorize-minimize problems written out in NumPy, in the coordinates that derived surrogates use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, gammaln, log_expit, logit

# Days with 0 to 9 death notices of women aged 80 and over in The Times, 1910-1912 (Hasselblad, 1969).
DEATH_NOTICE_DAYS = np.array([162.0, 267, 271, 185, 111, 61, 27, 8, 3, 1])
DEATH_NOTICE_OBJECTIVE = 1989.94585988
DEATH_NOTICE_PARAMETERS = np.array([0.3598853969849338, 2.663404356632471, 1.2560951012243367])
FLOOR = 1e-14


def log_softmax(x):
    shifted = x - x.max()
    return shifted - np.log(np.exp(shifted).sum())


@dataclass
class MixtureBound:
    model: Any
    x: np.ndarray
    objective: float
    counts: np.ndarray  # responsibilities times weights, shape (components, rows)

    def __post_init__(self):
        self._expected, self.gradient = self.model.expected_loss(self.x, self.counts)

    def evaluate(self, y):
        value, gradient = self.model.expected_loss(y, self.counts)
        return self.objective + value - self._expected, gradient

    def minimize(self):
        return self.model.m_step(self.counts)

    @property
    def collapse(self):
        return self.model.collapse(self.x)


class Mixture:
    """Subclasses give `log_joint`, the `gradient` of the expected loss, and the `m_step`."""

    shifts = ()
    n_passes = 0

    @property
    def total_weight(self):
        return self.weights.sum()

    def at(self, x):
        self.n_passes += 1
        joint = self.log_joint(x)
        peak = joint.max(axis=0)
        marginal = peak + np.log(np.exp(joint - peak).sum(axis=0))
        return MixtureBound(self, x, float(-self.weights @ marginal), np.exp(joint - marginal) * self.weights)

    def expected_loss(self, x, counts):
        return -np.sum(counts * self.log_joint(x)), self.gradient(x, counts)

    def collapse(self, x):
        return None


class PoissonMixture(Mixture):
    """Two rates for a frequency table; x = (logit p, log rate 0, log rate 1), p being the weight of rate 1."""

    logarithmic = np.ones(3, bool)

    def __init__(self, weights=DEATH_NOTICE_DAYS):
        self.weights = np.asarray(weights, float)
        self.y = np.arange(float(len(weights)))
        self._constant = gammaln(self.y + 1)

    def log_joint(self, x):
        return (log_expit([-x[0], x[0]]) - np.exp(x[1:]))[:, None] + x[1:, None] * self.y - self._constant

    def gradient(self, x, counts):
        n = counts.sum(axis=1)
        return np.array([n[0] * expit(x[0]) - n[1] * expit(-x[0]), *(n * np.exp(x[1:]) - counts @ self.y)])

    def m_step(self, counts):
        n = counts.sum(axis=1)
        return np.log(np.maximum([n[1] / n[0], *(counts @ self.y / n)], FLOOR))

    def constrain(self, x):
        return np.array([expit(x[0]), *np.exp(x[1:])])

    def unconstrain(self, theta):
        return np.array([logit(theta[0]), *np.log(theta[1:])])

    def project(self, theta):
        return np.clip(theta, 1e-10, [1 - 1e-10, np.inf, np.inf])

    def constrained_gradient(self, bound):
        p, *rates = self.constrain(bound.x)
        return bound.gradient / [p * (1 - p), *rates]

    def random_starts(self, count, seed=0):
        rng = np.random.default_rng(seed)
        return [self.unconstrain(theta) for theta in np.c_[rng.uniform(size=count), rng.uniform(0, 4, (count, 2))]]


class GaussianMixture(Mixture):
    """x = (softmax weights, means, log sds); the last are left out if ``sd`` is given."""

    def __init__(self, y, k, sd=None):
        self.y, self.k, self.sd = y, k, sd
        self.weights = np.ones(len(y))
        self.logarithmic = np.repeat([True, False, True][: 2 if sd else 3], k)
        self.shifts = [np.arange(k)]

    def start(self, means, sds=None, weights=None):
        log_weights = np.zeros(self.k) if weights is None else np.log(weights)
        return np.r_[log_weights, means, [] if self.sd else np.log(sds)]

    def _standardized(self, x):
        k = self.k
        sd = np.full(k, self.sd) if self.sd else np.exp(x[2 * k :])
        return (self.y - x[k : 2 * k, None]) / sd[:, None], sd

    def log_joint(self, x):
        z, sd = self._standardized(x)
        return (log_softmax(x[: self.k]) - np.log(sd * np.sqrt(2 * np.pi)))[:, None] - z**2 / 2

    def gradient(self, x, counts):
        z, sd = self._standardized(x)
        n = counts.sum(axis=1)
        parts = [n.sum() * np.exp(log_softmax(x[: self.k])) - n, -(counts * z).sum(axis=1) / sd]
        return np.concatenate(parts if self.sd else [*parts, n - (counts * z**2).sum(axis=1)])

    def m_step(self, counts):
        n = counts.sum(axis=1)
        means = self.y[0] + counts @ (self.y - self.y[0]) / n
        variances = (counts * (self.y - means[:, None]) ** 2).sum(axis=1) / n
        sds = np.sqrt(np.maximum(variances, 1e-24 * self.y.var()))
        return self.start(means, sds, np.maximum(n / n.sum(), FLOOR))

    def collapse(self, x):
        narrow = np.flatnonzero(x[2 * self.k :] < np.log(1e-10 * self.y.std()))
        return f"component {narrow[0]}" if len(narrow) else None


class LatentClasses(Mixture):
    """Binary items; x = (softmax weights, logits by class and item). ``real`` hides that the logits are log-odds."""

    def __init__(self, y, k, real=False):
        self.y, counts = np.unique(np.asarray(y, float), axis=0, return_counts=True)
        self.k, self.weights = k, counts.astype(float)
        self.logarithmic = np.r_[np.ones(k, bool), np.full(k * y.shape[1], not real)]
        self.shifts = [np.arange(k)]

    @classmethod
    def simulate(cls, rows, items, k, seed, concentration=0.4, **options):
        """Item probabilities near 0 and 1 put the optimum of a small sample on the boundary."""
        rng = np.random.default_rng(seed)
        probabilities = rng.beta(concentration, concentration, (k, items))
        return cls(rng.uniform(size=(rows, items)) < probabilities[rng.integers(k, size=rows)], k, **options)

    def random_start(self, seed):
        return np.r_[np.zeros(self.k), np.random.default_rng(seed).normal(size=self.k * self.y.shape[1])]

    def log_joint(self, x):
        logits = x[self.k :].reshape(self.k, -1)
        return log_softmax(x[: self.k])[:, None] + log_expit(logits) @ self.y.T + log_expit(-logits) @ (1 - self.y.T)

    def gradient(self, x, counts):
        logits, n = x[self.k :].reshape(self.k, -1), counts.sum(axis=1)
        items = counts @ (1 - self.y) * expit(logits) - counts @ self.y * expit(-logits)
        return np.concatenate((n.sum() * np.exp(log_softmax(x[: self.k])) - n, items.ravel()))

    def m_step(self, counts):
        n = counts.sum(axis=1)
        ones, zeros = (np.maximum(counts @ y / n[:, None], FLOOR) for y in (self.y, 1 - self.y))
        return np.concatenate((np.log(np.maximum(n / n.sum(), FLOOR)), np.log(ones / zeros).ravel()))


@dataclass
class QuadraticBound:
    x: np.ndarray
    objective: float
    gradient: np.ndarray
    curvature: Any  # a number, a diagonal or a matrix

    def evaluate(self, y):
        step = y - self.x
        change = self.curvature @ step if np.ndim(self.curvature) == 2 else self.curvature * step
        return self.objective + step @ (self.gradient + change / 2), self.gradient + change

    def minimize(self):
        if np.ndim(self.curvature) == 2:
            return self.x - np.linalg.lstsq(self.curvature, self.gradient, rcond=1e-14)[0]
        return self.x - self.gradient / self.curvature


@dataclass
class Smooth:
    """Any function under a quadratic bound of known curvature. It has no optional capability."""

    function: Any
    gradient: Any
    curvature: Any

    def at(self, x):
        return QuadraticBound(x, float(self.function(x)), self.gradient(x), self.curvature)


def quadratic(hessian, curvature, minimum=0.0):
    return Smooth(lambda x: minimum + x @ hessian @ x / 2, lambda x: hessian @ x, curvature)


def cosine_saddle(size):
    """cos(x₀) + |x₁..|²/4: a saddle at 0 with eigenvalue -1; L = 1, M = 1 and f* = -1."""
    return Smooth(lambda x: np.cos(x[0]) + x[1:] @ x[1:] / 4, lambda x: np.r_[-np.sin(x[0]), x[1:] / 2], 1.0)


@dataclass
class GeometricMedian:
    """Weiszfeld's bound on a sum of distances."""

    points: np.ndarray

    def at(self, x):
        distances = np.linalg.norm(x - self.points, axis=1)
        return QuadraticBound(x, distances.sum(), (1 / distances) @ (x - self.points), np.sum(1 / distances))


class Wrapped:
    """``inner`` with each bound passed through ``wrap``."""

    def __init__(self, inner, wrap):
        self.inner, self.wrap = inner, wrap

    def at(self, x):
        return self.wrap(self.inner.at(x))

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Altered:
    """``bound`` with some attributes replaced or added."""

    def __init__(self, bound, **changes):
        self.bound = bound
        vars(self).update(changes)

    def __getattr__(self, name):
        return getattr(self.bound, name)


def iterative(surrogate, overshoot):
    """``surrogate`` as if its M-step were numerical, with a first guess that is ``overshoot`` times too long."""

    def wrap(bound):
        step = bound.minimize() - bound.x
        return Altered(
            bound,
            propose=lambda: bound.x + overshoot * step,
            iterates=lambda: (bound.x + share * step for share in (0.5, 0.75, 0.875, 1.0)),
        )

    return Wrapped(surrogate, wrap)


def two_clusters(rows=200, gap=6.0, share=0.5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=rows) + np.where(np.arange(rows) < share * rows, -gap / 2, gap / 2)
