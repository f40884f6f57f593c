"""Time and peak memory of `fit_batches` from 1e5 to 1e8 rows, and passes of the stochastic methods on 1e7 rows.

Run ``python benchmarks/scale.py``, or name one table: ``memory [largest power of 10]`` or ``passes``. Each size runs in
a fresh process, which fails if its resident memory ever exceeds 2 GB.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import emppl
from emppl.algorithms import Descent

BATCH, CAP = 1_000_000, 2e9


@emppl.em(progress=False)
def mixture(x):
    w = numpyro.param("w", np.full(2, 0.5), constraint=constraints.simplex)
    mu = numpyro.param("mu", np.array([-2.0, 0.5]))
    sd = numpyro.param("sd", np.array([2.0, 1.5]), constraint=constraints.positive)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("x", dist.Normal(mu[z], sd[z]), obs=x)


def simulate(start, stop, rows, gap):
    """Some of the rows of two Gaussians, sorted by class: 30% from the first."""
    second = np.arange(start, stop) >= 0.3 * rows
    return gap * second + np.where(second, 0.8, 1.0) * np.random.default_rng(start).normal(size=stop - start)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fit_file(path):
    def batches():
        with open(path, "rb") as file:
            while (x := np.fromfile(file, count=BATCH)).size:
                if peak_bytes() > CAP:
                    raise MemoryError(f"The process has used more than {CAP / 1e9:g} GB.")
                yield x

    began = perf_counter()
    fit = mixture.fit_batches(batches)
    seconds, began = perf_counter() - began, perf_counter()
    fit.surrogate.at(fit.x)
    assert fit.converged and np.allclose(np.sort(fit.params["mu"]), [0, 5], atol=0.05)
    print(json.dumps([seconds, fit.n_passes, perf_counter() - began, peak_bytes() / 1e6]))


def memory(largest="8"):
    print("| Rows | Whole fit, s | Passes | One pass, s | Peak memory, MB |\n|---|---|---|---|---|")
    for power in range(5, int(largest) + 1):
        with tempfile.TemporaryDirectory() as directory:
            rows, path = 10**power, Path(directory, "x")
            with path.open("wb") as file:
                for start in range(0, rows, BATCH):
                    simulate(start, min(start + BATCH, rows), rows, gap=5.0).tofile(file)
            output = subprocess.check_output([sys.executable, __file__, "fit_file", path])
        print("| 10^{} | {:.1f} | {} | {:.3f} | {:.0f} |".format(power, *json.loads(output)), flush=True)


def passes(rows=10**7):
    methods = ("em", "stochastic", "variance_reduced", "mirror", "accelerated")
    print("\n| Gap between the means |", *(f'`"{method}"` |' for method in methods))
    print("|---" * (1 + len(methods)) + "|")
    for gap in (1.5, 2.5, 5.0):
        surrogate = mixture.surrogate(simulate(0, rows, rows, gap))
        start = surrogate.space.declared()
        target = Descent(surrogate, start, "accelerated").advance().objective + 1e-4 * rows
        counts = [passes_to(target, Descent(surrogate, start, method)) for method in methods]
        print(f"| {gap} |", *(f"{count} |" for count in counts), flush=True)


def passes_to(target, descent):
    while descent.objective > target:
        assert descent.status == "running"
        descent.advance(1)
    return descent.n_passes


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"memory": memory, "passes": passes, "fit_file": fit_file}[sys.argv[1]](*sys.argv[2:])
    else:
        memory()
        passes()
