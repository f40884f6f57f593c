"""How often each method ends with a dead component, on the exact likelihood of random Bernoulli mixtures."""

import argparse
from itertools import product

import emppl

METHODS = {"gd": emppl.GD(step=0.02), "em": "em", "auto": "auto"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--k", type=int, nargs="+", default=[2, 3, 4, 5, 6], help="numbers of components")
    parser.add_argument("--d", type=int, nargs="+", default=[5, 8], help="numbers of coins")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--max-iter", type=int, default=1000)
    given = parser.parse_args()

    print(f"Of {given.trials} trials: with a dead component; median divergence from the truth\n")
    print("| K | D | " + " | ".join(METHODS) + " |\n" + "|---" * (2 + len(METHODS)) + "|")
    for d, k in product(given.d, given.k):
        found = emppl.study.bernoulli_trials(k, d, given.trials, METHODS, max_iter=given.max_iter, tol=1e-9)
        cells = [f"{row.with_dead}; {row.median_gap:.0e}" for row in found.summary().itertuples()]
        print(f"| {k} | {d} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
