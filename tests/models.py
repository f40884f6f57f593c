"""Models and simulated data that several test files share.

The declaring helpers give each parameter an arbitrary value that depends only on its name and shape, so that
``init="model"`` evaluates a model at a point without symmetries.
"""

import zlib

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit, softmax

N = 200  # One size for most fits, so that they share compiled code.


def noise(name, *shape):
    """Standard normal values, seeded by a name."""
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)


def codes(name, levels, *shape):
    """Uniform codes below ``levels``, seeded by a name."""
    return (stats.norm.cdf(noise(name, *shape)) * levels).astype(int)


def with_gaps(values, *cells):
    """A float copy with NaN in the given cells."""
    values = np.array(values, float)
    for cell in cells:
        values[cell] = np.nan
    return values


def clusters(means, sds=1.0, counts=None, name="clusters"):
    """Normal clusters, one after the other; by default N points in equal shares."""
    z = np.repeat(np.arange(len(means)), counts or N // len(means))
    return np.asarray(means, float)[z] + np.broadcast_to(sds, len(means))[z] * noise(name, len(z))


def real(name, *shape):
    return numpyro.param(name, jnp.asarray(noise(name, *shape)))


def positive(name, *shape):
    return numpyro.param(name, jnp.asarray(np.exp(noise(name, *shape) / 4)), constraint=constraints.positive)


def probability(name, *shape):
    return numpyro.param(name, jnp.asarray(expit(noise(name, *shape))), constraint=constraints.unit_interval)


def simplex(name, *shape):
    return numpyro.param(name, jnp.asarray(softmax(noise(name, *shape), axis=-1)), constraint=constraints.simplex)


def definite(name, *shape):
    root = noise(name, *shape) / 3
    value = np.eye(shape[-1]) + root @ np.swapaxes(root, -1, -2)
    return numpyro.param(name, jnp.asarray(value), constraint=constraints.positive_definite)


def gaussian_mixture(x, k=2):
    w, mu, sd = simplex("w", k), real("mu", k), positive("sd", k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.Normal(mu[z], sd[z]), obs=x)


def gaussian_mixture_terms(params, x):
    """log p(x, z) of ``gaussian_mixture`` by SciPy, (N, K)."""
    return np.log(params["w"]) + stats.norm.logpdf(x[:, None], params["mu"], params["sd"])


def full_mixture(x, k=2):
    n, d = x.shape
    w, mu, cov = simplex("w", k), real("mu", k, d), definite("cov", k, d, d)
    with numpyro.plate("rows", n):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.MultivariateNormal(mu[z], covariance_matrix=cov[z]), obs=x)


def latent_classes(answers, levels=4, concentration=None):
    n, items = answers.shape
    w = simplex("w", 2)
    if concentration is None:
        probs = simplex("probs", 2, items, levels)
    else:
        probs = numpyro.sample("probs", dist.Dirichlet(jnp.full((2, items, levels), concentration)).to_event(2))
    with numpyro.plate("rows", n, dim=-2):
        z = numpyro.sample("z", dist.Categorical(w))
        with numpyro.plate("items", items, dim=-1) as item:
            numpyro.sample("answers", dist.Categorical(probs[z, item]), obs=answers)


def mixture_of_regressions(x, y):
    w, slope, sd = simplex("w", 2), real("slope", 2), positive("sd")
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", dist.Normal(slope[z] * x, sd), obs=y)


def hmm_parameters(k, *channels):
    return simplex("initial", k), simplex("transition", k, k), real("mu", k, *channels), positive("sd", k, *channels)


def hmm(y, k=2):
    """One sequence, (T,) or (T, channels)."""
    initial, transition, mu, sd = hmm_parameters(k, *y.shape[1:])

    def step(probs, y_t):
        z = numpyro.sample("z", dist.Categorical(probs))
        numpyro.sample("y", dist.Normal(mu[z], sd[z]).to_event(y.ndim - 1), obs=y_t)
        return transition[z], None

    scan(step, initial, y)


def ragged_hmm(y, present):
    """Sequences in the columns of ``y``."""
    initial, transition, mu, sd = hmm_parameters(2)

    def step(probs, row):
        y_t, present_t = row
        with numpyro.plate("sequences", y.shape[1]), numpyro.handlers.mask(mask=present_t):
            z = numpyro.sample("z", dist.Categorical(probs))
            numpyro.sample("y", dist.Normal(mu[z], sd[z]), obs=y_t)
        return transition[z], None

    scan(step, jnp.tile(initial, (y.shape[1], 1)), (y, present))


def hmm_terms(params, y):
    """The arguments of the oracle's ``forward`` and ``forward_backward`` for one sequence of ``hmm``."""
    cells = stats.norm.logpdf(y[:, None], params["mu"], params["sd"])
    return params["initial"], params["transition"], cells.reshape(*cells.shape[:2], -1).sum(-1)
