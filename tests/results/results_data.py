"""Data and models for the tests of what a fit gives."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from models import N, clusters, noise, positive, real, simplex, with_gaps

X = clusters([0, 3], [1, 0.6])
STATES = np.arange(N) // 20 % 2
SERIES = with_gaps(3.0 * STATES + noise("series", N), 7)
COUNTS = np.array([12, 30, 0, 58])


def normal(x):
    mu, sd = real("mu"), positive("sd")
    numpyro.deterministic("variance", sd**2)
    numpyro.deterministic("cv", mu / sd)
    numpyro.sample("x", dist.Normal(mu, sd), obs=x)


def frequencies(counts):
    p = simplex("p", len(counts))
    seen = np.flatnonzero(counts)
    with numpyro.handlers.scale(scale=counts[seen]), numpyro.plate("rows", len(seen)):
        numpyro.sample("code", dist.Categorical(p), obs=seen)
