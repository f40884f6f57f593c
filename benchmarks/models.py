"""The plain NumPyro models that the benchmarks fit, and data for them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints


def simplex(name, *shape):
    return numpyro.param(name, jnp.ones(shape) / shape[-1], constraint=constraints.simplex)


def positive(name, *shape):
    return numpyro.param(name, jnp.ones(shape), constraint=constraints.positive)


def full_mixture(x, k):
    n, d = x.shape
    w, mu = simplex("w", k), numpyro.param("mu", jnp.zeros((k, d)))
    cov = numpyro.param("cov", jnp.tile(jnp.eye(d), (k, 1, 1)), constraint=constraints.positive_definite)
    with numpyro.plate("rows", n):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.MultivariateNormal(mu[z], cov[z]), obs=x)


def diagonal_mixture(x, k):
    n, d = x.shape
    w, mu, sd = simplex("w", k), numpyro.param("mu", jnp.zeros((k, d))), positive("sd", k, d)
    with numpyro.plate("rows", n):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.Normal(mu[z], sd[z]).to_event(1), obs=x)


def bernoulli_mixture(x, k):
    n, d = x.shape
    w, p = simplex("w", k), numpyro.param("p", jnp.full((k, d), 0.5), constraint=constraints.unit_interval)
    with numpyro.plate("rows", n):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.Bernoulli(p[z]).to_event(1), obs=x)


def hmm(y, k):
    """`y` is (steps, sequences)."""
    initial, transition = simplex("initial", k), simplex("transition", k, k)
    mu, sd = numpyro.param("mu", jnp.zeros(k)), positive("sd", k)

    def step(probs, y_t):
        with numpyro.plate("sequences", y.shape[1]):
            z = numpyro.sample("z", dist.Categorical(probs))
            numpyro.sample("y", dist.Normal(mu[z], sd[z]), obs=y_t)
        return transition[z], None

    scan(step, jnp.tile(initial, (y.shape[1], 1)), y)


def clusters(n, d, k, spread=2.0, seed=0):
    rng = np.random.default_rng(seed)
    return (spread * rng.normal(size=(k, d)))[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def binary_classes(n, d, k, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.random((n, d)) < rng.uniform(0.1, 0.9, (k, d))[rng.integers(k, size=n)]).astype(float)


def sticky(k):
    return 0.9 * np.eye(k) + 0.1 / k


def regimes(steps, sequences, k, seed=0):
    """A chain that redraws its state one step in ten, seen through unit noise around means 0, 2, 4, ..."""
    rng = np.random.default_rng(seed)
    redrawn = np.where(rng.random((steps, sequences)) < 0.1, np.arange(steps)[:, None], 0)
    states = np.take_along_axis(rng.integers(k, size=(steps, sequences)), np.maximum.accumulate(redrawn), 0)
    return 2.0 * states + rng.normal(size=states.shape)
