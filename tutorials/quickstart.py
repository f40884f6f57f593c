"""Fit two Gaussians to the waiting times between eruptions of Old Faithful."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import emppl


@emppl.em
def mixture(x, k):
    w = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    with numpyro.plate("components", k):
        mu = numpyro.sample("mu", dist.Normal(70, 30))
        sd = numpyro.sample("sd", dist.HalfNormal(20))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.Normal(mu[z], sd[z]), obs=x)


waiting = pd.read_csv(Path(__file__).parent / "data" / "faithful.csv")["waiting"]
fit = mixture.fit(waiting, k=2)
print(fit, fit.summary().round(3), sep="\n\n")
