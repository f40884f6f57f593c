"""Effective draws per second of `Fit.compare_mcmc` against NumPyro's NUTS with enumeration.

Both sample the same posterior in float64, with 4 chains of 1,000 draws, their own default warm-up (NumPyro has none,
and gets the usual 1,000) and all cores. Each runs in a fresh process, so compilation counts; so does emppl's fit.
The effective sample size is the least over all cells, after sorting each draw's components by their means.

Run: python benchmarks/mcmc.py [case ...]. It needs funsor.
"""

import os
import sys
import time

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.random import key
from models import regimes
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from timing import fresh, header, row

import emppl

CHAINS, DRAWS, WARMUP, STATES = 4, 1000, 1000, 3
ENUMERATE = {"enumerate": "parallel"}


def components():
    with numpyro.plate("components", STATES):
        return numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("sd", dist.LogNormal(0, 1))


def mixture(x):
    w, (mu, sd) = numpyro.sample("w", dist.Dirichlet(jnp.ones(STATES))), components()
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w), infer=dict(ENUMERATE))
        numpyro.sample("x", dist.Normal(mu[z], sd[z]), obs=x)


def hmm(y):
    transition = numpyro.sample("transition", dist.Dirichlet(jnp.ones((STATES, STATES))).to_event(1))
    (mu, sd), first = components(), jnp.ones(STATES) / STATES

    def step(previous, now):
        probs = jnp.where(now[0] == 0, first, transition[previous])
        z = numpyro.sample("z", dist.Categorical(probs), infer=dict(ENUMERATE))
        numpyro.sample("y", dist.Normal(mu[z], sd[z]), obs=now[1])
        return z, None

    scan(step, 0, (jnp.arange(len(y)), y))


def separated(rows):
    rng = np.random.default_rng(0)
    return 4.0 * rng.integers(STATES, size=rows) + rng.normal(size=rows)


CASES = {
    "mixture-1000": (mixture, lambda: separated(1000)),
    "mixture-10000": (mixture, lambda: separated(10_000)),
    "hmm-1000": (hmm, lambda: regimes(1000, 1, STATES)[:, 0]),
}


def by_emppl(model, data):
    comparison = emppl.em(model, progress=False).fit(data).compare_mcmc(num_chains=CHAINS, num_samples=DRAWS)
    return comparison.draws


def by_numpyro(model, data):
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
    )
    mcmc.run(key(0), data)
    return {name: np.asarray(draws) for name, draws in mcmc.get_samples(group_by_chain=True).items()}


def least_ess(draws):
    order, sizes = draws["mu"].argsort(-1), []
    for own in draws.values():
        if own.ndim == 4:
            own = np.take_along_axis(np.take_along_axis(own, order[..., None], 2), order[..., None, :], 3)
        else:
            own = np.take_along_axis(own, order, 2)
        sizes.append(effective_sample_size(own).min())
    return float(min(sizes))


def measure(sampler, case):
    if sampler is by_numpyro:
        numpyro.enable_x64()
        numpyro.set_host_device_count(max(CHAINS, os.cpu_count()))
    model, data = CASES[case][0], CASES[case][1]()
    start = time.perf_counter()
    draws = sampler(model, data)
    return time.perf_counter() - start, least_ess(draws)


def main(cases):
    header("Case", "emppl: seconds", "ESS", "NumPyro: seconds", "ESS", "Ratio of ESS per second")
    for case in cases or CASES:
        (ours, our_ess), (theirs, their_ess) = (fresh(measure, sampler, case) for sampler in (by_emppl, by_numpyro))
        ratio = our_ess / ours / (their_ess / theirs)
        row(case, f"{ours:.1f}", f"{our_ess:.0f}", f"{theirs:.1f}", f"{their_ess:.0f}", f"{ratio:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
