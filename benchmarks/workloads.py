"""Models and simulated data that nothing was tuned to, each with the fastest peer that fits it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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


class Workload(NamedTuple):
    model: Callable
    args: tuple
    peer: str
    # The peer's default fit, and the log-likelihood of its result.
    run: Callable
    score: Callable
    # For a peer whose default stops short: its fit from a given seed, to a tight tolerance.
    thorough: Callable | None = None


def gaussian(n, d, k, kind):
    x = models.clusters(n, d, k, spread=3 / d**0.25, seed=1)
    model = models.full_mixture if kind == "full" else models.diagonal_mixture

    def run(seed=0, **options):
        return GaussianMixture(k, covariance_type=kind, random_state=seed, **options).fit(x)

    thorough = partial(run, tol=0.01 / n, max_iter=300)
    return Workload(model, (x, k), "scikit-learn", run, lambda fit: fit.score(x) * n, thorough)


def survey(n=100_003, items=12, k=4):
    rng = np.random.default_rng(1)
    chances = rng.dirichlet(np.ones(5), (k, items)).cumsum(-1)[rng.integers(k, size=n)]
    answers = np.where(rng.random((n, items)) < 0.3, np.nan, (rng.random((n, items, 1)) > chances).sum(-1))
    peer = StepMix(k, measurement="categorical_nan", random_state=0, progress_bar=0)
    return Workload(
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
    return Workload(
        models.mixed_columns, (numbers, flags, k), "StepMix", lambda: peer.fit(both), lambda fit: fit.score(both) * n
    )


def design(n, p):
    rng = np.random.default_rng(1)
    return rng, np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])


def zero_inflated(n=500_009):
    rng, x = design(n, 6)
    counts = rng.poisson(np.exp(x @ rng.normal(0.2, 0.2, 6))) * (rng.random(n) > expit(x @ rng.normal(0, 0.5, 6)))

    def peer():
        return sm.ZeroInflatedPoisson(counts, x, exog_infl=x).fit(maxiter=200, disp=0, skip_hessian=True)

    return Workload(models.zero_inflated, (x, counts), "statsmodels", peer, lambda fit: fit.llf)


def mixed_model(n=200_003):
    (rng, x), groups = design(n, 4), n // 20 + 7
    group = rng.integers(groups, size=n)
    y = x @ [3, 1, -1, 0.5] + 0.7 * rng.normal(size=groups)[group] + rng.normal(size=n)

    def peer():
        return sm.MixedLM(y, x, group).fit(reml=False)

    return Workload(models.random_intercepts, (x, group, y, groups), "statsmodels", peer, lambda fit: fit.llf)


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

    return Workload(model, args, "SVI, 500 steps", peer, lambda result: -float(result.losses[-1]))


def regressions(n=200_003, k=3):
    rng, x = design(n, 5)
    y = (x * rng.normal(size=(k, 5))[rng.integers(k, size=n)]).sum(1) + 0.5 * rng.normal(size=n)
    return by_svi(models.mixture_of_regressions, x, y, k)


def logistic_regressions(n=100_003, k=2):
    rng, x = design(n, 8)
    logits = (x * rng.normal(size=(k, 8))[rng.integers(k, size=n)]).sum(1)
    return by_svi(models.mixture_of_logistic_regressions, x, (rng.random(n) < expit(logits)).astype(int), k)


def heavy_tails(n=200_003, k=3):
    rng = np.random.default_rng(1)
    return by_svi(models.student_mixture, 4.0 * rng.integers(k, size=n) - 4 + rng.standard_t(4, n), k)


def chains(sequences=2003, steps=251, k=5):
    y = models.regimes(steps, sequences, k, seed=1)
    stacked = y.T.reshape(-1, 1), [steps] * sequences
    peer = GaussianHMM(k, n_iter=100, implementation="scaling", random_state=0)
    return Workload(
        models.hmm, (y, k), "hmmlearn, 100 iterations", lambda: peer.fit(*stacked), lambda fit: fit.score(*stacked)
    )


WORKLOADS = {
    "Gaussian, 503 × 2, K=3, full": partial(gaussian, 503, 2, 3, "full"),
    "Gaussian, 2,000,003 × 1, K=2": partial(gaussian, 2_000_003, 1, 2, "diag"),
    "Gaussian, 300,007 × 10, K=8, full": partial(gaussian, 300_007, 10, 8, "full"),
    "Gaussian, 50,021 × 300, K=5, diagonal": partial(gaussian, 50_021, 300, 5, "diag"),
    "Gaussian, 20,011 × 300, K=3, full": partial(gaussian, 20_011, 300, 3, "full"),
    "Gaussian, 100,003 × 8, K=100, diagonal": partial(gaussian, 100_003, 8, 100, "diag"),
    "Latent classes, 100,003 × 12, 30% NaN": survey,
    "Mixed columns, 200,003 × 12": mixed,
    "Zero-inflated regression, 500,009 × 6": zero_inflated,
    "Mixture of regressions, 200,003 × 5": regressions,
    "Mixture of logistic regressions, 100,003 × 8": logistic_regressions,
    "Student-t mixture, 200,003": heavy_tails,
    "Random intercepts, 200,003 rows in long format": mixed_model,
    "HMM, 2003 × 251, K=5": chains,
}
