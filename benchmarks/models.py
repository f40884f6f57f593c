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


def two_parameter_logistic(answers):
    people, items = answers.shape
    slope, intercept = numpyro.param("slope", jnp.ones(items)), numpyro.param("intercept", jnp.zeros(items))
    with numpyro.plate("people", people):
        ability = numpyro.sample("ability", dist.Normal(0.0, 1.0))
        numpyro.sample("answers", dist.Bernoulli(logits=intercept + slope * ability[:, None]).to_event(1), obs=answers)


def latent_classes(answers, k, levels):
    n, items = answers.shape
    w, probs = simplex("w", k), simplex("probs", k, items, levels)
    with numpyro.plate("rows", n):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("answers", dist.Categorical(probs[z]).to_event(1), obs=answers)


def mixed_columns(numbers, flags, k):
    w, mu = simplex("w", k), numpyro.param("mu", jnp.zeros((k, numbers.shape[1])))
    sd, logits = positive("sd", k, numbers.shape[1]), numpyro.param("logits", jnp.zeros((k, flags.shape[1])))
    with numpyro.plate("rows", len(numbers)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("numbers", dist.Normal(mu[z], sd[z]).to_event(1), obs=numbers)
        numpyro.sample("flags", dist.Bernoulli(logits=logits[z]).to_event(1), obs=flags)


def zero_inflated(x, counts):
    beta, gamma = numpyro.param("beta", jnp.zeros(x.shape[1])), numpyro.param("gamma", jnp.zeros(x.shape[1]))
    with numpyro.plate("rows", len(x)):
        fn = dist.ZeroInflatedDistribution(dist.Poisson(jnp.exp(x @ beta)), gate_logits=x @ gamma)
        numpyro.sample("counts", fn, obs=counts)


def random_intercepts(x, group, y, groups):
    beta, between, within = numpyro.param("beta", jnp.zeros(x.shape[1])), positive("between"), positive("within")
    with numpyro.plate("groups", groups):
        effect = numpyro.sample("effect", dist.Normal(0.0, between))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(x @ beta + effect[group], within), obs=y)


def mixture_of_regressions(x, y, k):
    w, beta, sd = simplex("w", k), numpyro.param("beta", jnp.zeros((k, x.shape[1]))), positive("sd", k)
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", dist.Normal((x * beta[z]).sum(-1), sd[z]), obs=y)


def mixture_of_logistic_regressions(x, y, k):
    w, beta = simplex("w", k), numpyro.param("beta", jnp.zeros((k, x.shape[1])))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", dist.Bernoulli(logits=(x * beta[z]).sum(-1)), obs=y)


def student_mixture(x, k):
    w, loc, scale = simplex("w", k), numpyro.param("loc", jnp.linspace(-1, 1, k)), positive("scale", k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.StudentT(4.0, loc[z], scale[z]), obs=x)
