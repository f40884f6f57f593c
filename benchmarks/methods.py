"""Each method from one start in a fresh process, beside scikit-learn's EM from the same start."""

import sys
from functools import partial

import models
import numpy as np
from sklearn.mixture import GaussianMixture
from timing import first_and_second, fresh, header, row, timed

import emppl
from emppl.algorithms import METHODS

COLUMNS, STATES, TOL, MAX_ITER = 5, 4, 1e-9, 300


def problem(n):
    """Overlapping clusters, and a start at the first few rows."""
    x = models.clusters(n, COLUMNS, STATES, spread=1.5, seed=3)
    return x, {"w": np.full(STATES, 1 / STATES), "mu": x[:STATES], "sd": np.ones((STATES, COLUMNS))}


def by_emppl(n, method):
    x, init = problem(n)
    estimator = emppl.em(models.diagonal_mixture, method=method, init=init, tol=TOL, max_iter=MAX_ITER, progress=False)
    fit, first, second = first_and_second(partial(estimator.fit, x, STATES))
    return f"{first:.2f}", f"{second:.2f}", fit.n_passes, f"{fit.log_likelihood:.2f}"


def by_sklearn(n):
    x, init = problem(n)
    start = {"weights_init": init["w"], "means_init": init["mu"], "precisions_init": init["sd"] ** -2}
    peer = GaussianMixture(STATES, covariance_type="diag", tol=TOL, max_iter=MAX_ITER, reg_covar=0, **start)
    seconds = timed(partial(peer.fit, x))[1]
    return f"{seconds:.2f}", "", peer.n_iter_, f"{peer.score(x) * n:.2f}"


if __name__ == "__main__":
    header("Rows", "Method", "First, s", "Second, s", "Passes", "Log-likelihood")
    for n in (1009, 1_000_003):
        row(f"{n:,}", "scikit-learn", *fresh(by_sklearn, n))
        for method in sys.argv[1:] or ("auto", *METHODS):
            row(f"{n:,}", f"`{method}`", *fresh(by_emppl, n, method))
