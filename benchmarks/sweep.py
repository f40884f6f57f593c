"""Default fits and the calls that follow them, beside the peers' defaults, on inputs that nothing was tuned to.

A first call includes compilation. Peers often stop early or in a lower optimum, so their shortfall in log-likelihood
is shown. Arguments select workloads by a part of their name.
"""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import models
import numpy as np
import statsmodels.api as sm
from hmmlearn.hmm import GaussianHMM
from numpyro import handlers, optim
from numpyro.infer import SVI, TraceEnum_ELBO
from scipy.special import expit
from sklearn.mixture import GaussianMixture
from stepmix import StepMix
from timing import header, row, seconds

import emppl


def gaussian(n, d, k, kind):
    x = models.clusters(n, d, k, spread=3 / d**0.25, seed=1)
    model = models.full_mixture if kind == "full" else models.diagonal_mixture
    peer = GaussianMixture(k, covariance_type=kind, random_state=0)
    return model, (x, k), "scikit-learn", lambda: peer.fit(x), lambda fit: fit.score(x) * n


def survey(n=100_003, items=12, k=4):
    rng = np.random.default_rng(1)
    chances = rng.dirichlet(np.ones(5), (k, items)).cumsum(-1)[rng.integers(k, size=n)]
    answers = np.where(rng.random((n, items)) < 0.3, np.nan, (rng.random((n, items, 1)) > chances).sum(-1))
    peer = StepMix(k, measurement="categorical_nan", random_state=0, progress_bar=0)
    return (
        models.latent_classes,
        (answers, k, 5),
        "StepMix",
        lambda: peer.fit(answers),
        lambda fit: fit.score(answers) * n,
    )


def mixed(n=200_003, k=5):
    rng = np.random.default_rng(1)
    z = rng.integers(k, size=n)
    numbers = rng.normal(size=(k, 4))[z] + rng.normal(size=(n, 4))
    flags = (rng.random((n, 8)) < rng.uniform(0.1, 0.9, (k, 8))[z]).astype(float)
    both = np.hstack([numbers, flags])
    kinds = {"numbers": {"model": "gaussian_diag", "n_columns": 4}, "flags": {"model": "binary", "n_columns": 8}}
    peer = StepMix(k, measurement=kinds, random_state=0, progress_bar=0)
    return models.mixed_columns, (numbers, flags, k), "StepMix", lambda: peer.fit(both), lambda fit: fit.score(both) * n


def design(n, p):
    rng = np.random.default_rng(1)
    return rng, np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])


def zero_inflated(n=500_009):
    rng, x = design(n, 6)
    counts = rng.poisson(np.exp(x @ rng.normal(0.2, 0.2, 6))) * (rng.random(n) > expit(x @ rng.normal(0, 0.5, 6)))

    def peer():
        return sm.ZeroInflatedPoisson(counts, x, exog_infl=x).fit(maxiter=200, disp=0, skip_hessian=True)

    return models.zero_inflated, (x, counts), "statsmodels", peer, lambda fit: fit.llf


def mixed_model(n=200_003, groups=10_007):
    rng, x = design(n, 4)
    group = rng.integers(groups, size=n)
    y = x @ [3, 1, -1, 0.5] + 0.7 * rng.normal(size=groups)[group] + rng.normal(size=n)

    def peer():
        return sm.MixedLM(y, x, group).fit(reml=False)

    return models.random_intercepts, (x, group, y, groups), "statsmodels", peer, lambda fit: fit.llf


def by_svi(model, *args):
    """NumPyro's own route, from a start that breaks the symmetry."""
    rng = np.random.default_rng(0)
    marked = handlers.infer_config(model, lambda site: {"enumerate": "parallel"} if site["name"] == "z" else {})

    def peer():
        with jax.enable_x64(True):
            svi = SVI(marked, lambda *args: None, optim.Adam(0.05), TraceEnum_ELBO(max_plate_nesting=1))
            copies = [np.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            start = {"beta": rng.normal(size=(args[-1], args[0].shape[1]))} if args[0].ndim > 1 else None
            return jax.block_until_ready(
                svi.run(jax.random.key(0), 500, *copies, progress_bar=False, init_params=start)
            )

    return model, args, "SVI, 500 steps", peer, lambda result: -float(result.losses[-1])


def regressions(n=200_003, k=3):
    rng, x = design(n, 5)
    y = (x * rng.normal(size=(k, 5))[rng.integers(k, size=n)]).sum(1) + 0.5 * rng.normal(size=n)
    return by_svi(models.mixture_of_regressions, x, y, k)


def heavy_tails(n=200_003, k=3):
    rng = np.random.default_rng(1)
    return by_svi(models.student_mixture, 4.0 * rng.integers(k, size=n) - 4 + rng.standard_t(4, n), k)


def chains(steps=251, sequences=2003, k=5):
    y = models.regimes(steps, sequences, k, seed=1)
    stacked = y.T.reshape(-1, 1), [steps] * sequences
    peer = GaussianHMM(k, n_iter=100, implementation="scaling", random_state=0)
    return models.hmm, (y, k), "hmmlearn, 100 iterations", lambda: peer.fit(*stacked), lambda fit: fit.score(*stacked)


WORKLOADS = {
    "Gaussian, 503 × 2, K=3, full": partial(gaussian, 503, 2, 3, "full"),
    "Gaussian, 2,000,003 × 1, K=2": partial(gaussian, 2_000_003, 1, 2, "diag"),
    "Gaussian, 300,007 × 10, K=8, full": partial(gaussian, 300_007, 10, 8, "full"),
    "Gaussian, 50,021 × 300, K=5, diagonal": partial(gaussian, 50_021, 300, 5, "diag"),
    "Gaussian, 100,003 × 8, K=100, diagonal": partial(gaussian, 100_003, 8, 100, "diag"),
    "Latent classes, 100,003 × 12, 30% NaN": survey,
    "Mixed columns, 200,003 × 12": mixed,
    "Zero-inflated regression, 500,009 × 6": zero_inflated,
    "Mixture of regressions, 200,003 × 5": regressions,
    "Student-t mixture, 200,003": heavy_tails,
    "Random intercepts, 200,003 rows in long format": mixed_model,
    "HMM, 2003 × 251, K=5": chains,
}


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def fits(words):
    header("Default fit", "First, s", "Second, s", "Peer", "Peer, s", "Peer's shortfall", "Times faster, first")
    for name, workload in WORKLOADS.items():
        if not words or any(word in name for word in words):
            model, args, peer_name, peer, score = workload()
            fit, first = timed(partial(emppl.em(model, progress=False).fit, *args))
            second = seconds(partial(emppl.em(model, progress=False).fit, *args))
            result, other = timed(peer)
            shortfall = f"{fit.log_likelihood - score(result):z,.1f}"
            row(name, f"{first:.1f}", f"{second:.2f}", peer_name, f"{other:.2f}", shortfall, f"{other / first:.2g}")


def calls():
    x, y = models.clusters(1_000_003, 4, 6, seed=1), models.regimes(251, 2003, 5, seed=1)
    fit, peer = emppl.em(models.full_mixture, progress=False).fit(x, 6), GaussianMixture(6, max_iter=2).fit(x[:9999])
    chain, stacked = emppl.em(models.hmm, progress=False).fit(y, 5), (y.T.reshape(-1, 1), [251] * 2003)
    other = GaussianHMM(5, n_iter=2, implementation="scaling").fit(*stacked)
    gaps = np.where(np.random.default_rng(0).random((100_003, 4)) < 0.1, np.nan, x[:100_003])
    small = emppl.em(models.full_mixture, progress=False).fit(x[:2003], 6)
    header("Call", "First, s", "Second, s", "Peer, s")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fit.nc")
        for name, own, theirs in (
            ("`marginals`, 1,000,003 × 4, K=6", fit.marginals, lambda: peer.predict_proba(x)),
            ("`decode`", fit.decode, lambda: peer.predict(x)),
            ("`score_samples`", fit.score_samples, lambda: peer.score_samples(x)),
            ("`summary`", fit.summary, None),
            ("`save`", lambda: fit.save(path), None),
            ("`load`", lambda: emppl.load(path, models.full_mixture), None),
            ("`impute`, 100,003 × 4, 10% NaN", lambda: fit.impute(gaps, 6), None),
            ("`marginals`, HMM 2003 × 251", chain.marginals, lambda: other.predict_proba(*stacked)),
            ("`decode`, HMM", chain.decode, lambda: other.predict(*stacked)),
            ("`to_arviz`, 2003 × 4", small.to_arviz, None),
            ("`import emppl`", lambda: subprocess.check_call([sys.executable, "-c", "import emppl"]), None),
        ):
            row(name, f"{seconds(own):.2f}", f"{seconds(own):.2f}", f"{seconds(theirs):.2f}" if theirs else "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    if sys.argv[1:] != ["calls"]:
        fits(sys.argv[1:])
    if sys.argv[1:] in ([], ["calls"]):
        calls()
