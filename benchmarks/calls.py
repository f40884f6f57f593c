"""The calls that follow a fit, first and second, beside a peer's. Each group runs in a fresh process."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import numpy as np
import workloads
from hmmlearn.hmm import GaussianHMM
from sklearn.mixture import GaussianMixture
from timing import fresh, header, row, seconds

import emppl


def compare(name, own, peer="", theirs=None):
    first, second = seconds(own), seconds(own)
    row(name, f"{first:.2f}", f"{second:.2f}", peer, f"{seconds(theirs):.2f}" if theirs else "")


def mixture(n):
    x, size = models.clusters(n, 4, 6, seed=1), f"{n:,} × 4"
    fit, peer = emppl.em(models.full_mixture, progress=False).fit(x, 6), GaussianMixture(6, max_iter=2).fit(x[:9999])
    compare(f"`marginals`, {size}", fit.marginals, "scikit-learn", lambda: peer.predict_proba(x))
    compare(f"`decode`, {size}", fit.decode, "scikit-learn", lambda: peer.predict(x))
    compare(f"`score_samples`, {size}", fit.score_samples, "scikit-learn", lambda: peer.score_samples(x))
    gaps = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
    compare(f"`impute`, {size}, 30% NaN", lambda: fit.impute(gaps, 6))
    with tempfile.TemporaryDirectory() as folder:
        compare(f"`save`, {size}", partial(fit.save, path := Path(folder, "fit.nc")))
        compare(f"`load`, {size}", partial(emppl.load, path, models.full_mixture))
    compare(f"`summary`, {size}", fit.summary)
    compare(f"`to_arviz`, {size}", fit.to_arviz)


def chain():
    y = models.regimes(251, 2003, 5, seed=1)
    fit, stacked = emppl.em(models.hmm, progress=False).fit(y, 5), (y.T.reshape(-1, 1), [251] * 2003)
    peer = GaussianHMM(5, n_iter=2, implementation="scaling").fit(*stacked)
    compare("`marginals`, HMM 2003 × 251", fit.marginals, "hmmlearn", lambda: peer.predict_proba(*stacked))
    compare("`decode`, HMM 2003 × 251", fit.decode, "hmmlearn", lambda: peer.predict(*stacked))


def errors():
    workload = workloads.zero_inflated()
    fit, peer = emppl.em(workload.model, progress=False).fit(*workload.args), workload.run()
    name = "`stderr`, zero-inflated regression 500,009 × 6"
    compare(name, fit.standard_errors, "statsmodels", lambda: np.linalg.inv(peer.model.hessian(peer.params)))


def selection(n):
    x, model = models.clusters(n, 4, 3, seed=1), emppl.em(models.full_mixture, progress=False)

    def peer():
        return [GaussianMixture(k, random_state=0).fit(x).bic(x) for k in range(1, 6)]

    compare(f"`select`, {n:,} × 4, K=1 to 5", lambda: emppl.select(model, x, k=range(1, 6)).best, "scikit-learn", peer)


def imports():
    own, peer = (
        partial(subprocess.check_call, [sys.executable, "-c", f"import {name}"]) for name in ("emppl", "numpyro")
    )
    compare("`import emppl`", own, "NumPyro", peer)


GROUPS = (mixture, 2003), (mixture, 1_000_003), (chain,), (errors,), (selection, 2003), (selection, 100_003), (imports,)

if __name__ == "__main__":
    header("Call", "First, s", "Second, s", "Peer", "Peer, s")
    for function, *arguments in GROUPS:
        if not sys.argv[1:] or function.__name__ in sys.argv[1:]:
            fresh(function, *arguments)
