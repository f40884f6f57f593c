"""How often the 95% intervals of `Fit.summary` cover the values that made the data.

Run: python benchmarks/interval_coverage.py [replicates] [mixture|hmm]
"""

import sys

import numpy as np
from models import diagonal_mixture, hmm
from timing import header, row

import emppl

MIXTURE = {"w": np.array([0.35, 0.65]), "mu": np.array([[0.0], [3.5]]), "sd": np.array([[1.0], [0.7]])}
HMM = {"transition": np.array([[0.9, 0.1], [0.2, 0.8]]), "mu": np.array([0.0, 2.5]), "sd": np.array([1.0, 0.7])}


def mixture_data(rng, rows=1000):
    z = rng.choice(2, rows, p=MIXTURE["w"])
    return rng.normal(MIXTURE["mu"][z], MIXTURE["sd"][z])


def hmm_data(rng, steps=1000):
    z = [0]
    for chance in rng.random(steps - 1):
        z.append(int(chance < HMM["transition"][z[-1], 1]))
    return rng.normal(HMM["mu"][z], HMM["sd"][z])[:, None]


CASES = {"mixture": (diagonal_mixture, MIXTURE, mixture_data), "hmm": (hmm, HMM, hmm_data)}


def covers(model, truth, data):
    """For each cell, whether its interval holds the truth. A missing interval does not."""
    # A start that knows only which state has the lower mean keeps the labels, and no more.
    start = {"mu": np.quantile(data, [0.25, 0.75]).reshape(truth["mu"].shape)}
    table = emppl.em(model, init=start, progress=False).fit(data, 2).summary(list(truth))
    values = np.concatenate([value.ravel() for value in truth.values()])
    return (table["lower"] <= values) & (values <= table["upper"])


def main(replicates=1000, *names):
    header("Model", "Cell", f"Coverage in {replicates} data sets")
    for name in names or CASES:
        model, truth, simulate = CASES[name]
        rng = np.random.default_rng(0)
        shares = sum(covers(model, truth, simulate(rng)) for _ in range(int(replicates))) / int(replicates)
        for cell, share in (*shares.items(), ("all", shares.mean())):
            row(name, cell, f"{share:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
