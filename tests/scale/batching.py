"""Data sets whose batches have different plans, and what it means for two fits to be equal."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from models import clusters, codes, noise, probability, real, simplex, with_gaps

X = clusters([-1.0, 2.0], [1.0, 0.7])
START = {"w": np.array([0.3, 0.7]), "mu": np.array([-2.0, 0.5]), "sd": np.array([2.0, 1.5])}
# Only the first rows have gaps.
POINTS = with_gaps(np.column_stack([X, noise("other", 200) - X]), (3, 0), (10, 1), (20, 0))
POINTS_START = {"w": [0.4, 0.6], "mu": [[-1.0, 0.0], [1.0, -1.0]], "cov": np.eye(2)}
# Sorted, so that each batch lacks some regions.
REGIONS = np.sort(codes("regions", 5, 200))
VOTES = (noise("votes", 200, 3) + X[:, None] / 2 > REGIONS[:, None] / 3).astype(int)


def regional(regions, votes):
    """Latent classes whose shares depend on an observed category."""
    shares, chances = simplex("shares", 5, 2), probability("chances", 2, 3)
    with numpyro.plate("rows", len(votes)):
        z = numpyro.sample("z", dist.Categorical(shares[regions]))
        numpyro.sample("votes", dist.Bernoulli(chances[z]).to_event(1), obs=votes)


def located(x, transform=lambda x: x):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.Normal(real("mu"), 1.0), obs=transform(x))


def split(*arrays, at=(70, 71, 190), axis=0):
    """Uneven batches, one of them a single row."""
    return list(zip(*(np.split(array, at, axis) for array in arrays), strict=True))


def assert_same(fit, other, tolerance=1e-9):
    np.testing.assert_allclose([fit.objective, fit.log_likelihood], [other.objective, other.log_likelihood], rtol=1e-11)
    assert (fit.n_obs, fit.n_parameters) == (other.n_obs, other.n_parameters)
    for name, value in other.params.items():
        np.testing.assert_allclose(fit.params[name], value, atol=tolerance, rtol=0)
