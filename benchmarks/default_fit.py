"""Seconds to the answer with default options, compilation included. Each figure comes from a fresh process."""

import time
from pathlib import Path

import jax
import models
import pandas as pd
from numpyro import handlers, optim
from numpyro.infer import SVI, TraceEnum_ELBO
from sklearn.mixture import GaussianMixture
from timing import fresh, header, row, seconds

import emppl

REACHED = 0.01


def faithful():
    return pd.read_csv(Path(__file__).parents[1] / "tutorials" / "data" / "faithful.csv").to_numpy(float)


def overlapping():
    return models.clusters(10**6, 2, 4, spread=1.5)


def emppl_faithful():
    x, estimator = faithful(), emppl.em(models.full_mixture, progress=False)
    return seconds(lambda: estimator.fit(x, 2)), seconds(lambda: estimator.fit(x, 2), 10)


def svi_faithful():
    x = faithful()
    model = handlers.infer_config(
        models.full_mixture, lambda site: {"enumerate": "parallel"} if site["name"] == "z" else {}
    )
    svi = SVI(model, lambda x, k: None, optim.Adam(0.05), TraceEnum_ELBO(max_plate_nesting=1))
    return (seconds(lambda: jax.block_until_ready(svi.run(jax.random.key(0), 3000, x, 2, progress_bar=False))),)


def sklearn_faithful():
    x = faithful()
    return (seconds(lambda: GaussianMixture(2, n_init=10, random_state=0).fit(x), 10),)


def emppl_overlapping():
    x, start = overlapping(), time.perf_counter()
    fit = emppl.em(models.full_mixture, progress=False).fit(x, 4)
    return time.perf_counter() - start, fit.log_likelihood


def sklearn_overlapping(target):
    """One start, timed for just as many iterations as it needs to come within `REACHED` of the target."""
    x, spent, iterations = overlapping(), 0.0, 0
    peer = GaussianMixture(4, tol=0, max_iter=25, reg_covar=0, warm_start=True, random_state=0)
    while spent < 120 and (not iterations or peer.lower_bound_ * len(x) < target - REACHED):
        spent, iterations = spent + seconds(lambda: peer.fit(x)), iterations + peer.max_iter
    return spent, peer.lower_bound_ * len(x), iterations


def main():
    header("Task", "emppl, s", "Peer", "Peer, s", "Times faster")
    (first, second), (svi,), (sklearn,) = map(fresh, (emppl_faithful, svi_faithful, sklearn_faithful))
    row("Old Faithful, first fit", f"{first:.2f}", "NumPyro SVI, 3,000 steps", f"{svi:.2f}", f"{svi / first:.1f}")
    row(
        "Old Faithful, second fit",
        f"{second:.3f}",
        "scikit-learn, 10 starts",
        f"{sklearn:.3f}",
        f"{sklearn / second:.1f}",
    )
    own, target = fresh(emppl_overlapping)
    spent, reached, iterations = fresh(sklearn_overlapping, target)
    short = f", still {target - reached:.2f} short" if reached < target - REACHED else ""
    peer = f"scikit-learn, 1 start, {iterations:.0f} iterations{short}"
    row("10^6 × 2 overlapping Gaussians, K=4", f"{own:.1f}", peer, f"{spent:.1f}", f"{spent / own:.1f}")


if __name__ == "__main__":
    main()
