"""Print the table of passes in docs/methods.md: ``python tests/algorithms/pass_counts.py``."""

import numpy as np
from problems import GaussianMixture, LatentClasses, PoissonMixture, two_clusters

from emppl.algorithms import Descent


def cases():
    deaths = PoissonMixture()
    yield "Death notices", [(deaths, start) for start in deaths.random_starts(100)]
    for name, gap in [("Separated Gaussians", 6.0), ("Overlapping Gaussians", 2.5)]:
        models = [GaussianMixture(two_clusters(400, gap, 0.7, seed), 2) for seed in range(20)]
        yield name, [(model, model.start([-1, 1], [2, 2])) for model in models]
    models = [LatentClasses.simulate(120, 7, 3, seed) for seed in range(20)]
    yield "Latent classes on a boundary", [(model, model.random_start(seed)) for seed, model in enumerate(models)]


if __name__ == "__main__":
    for name, problems in cases():
        plain, fast = (
            np.array([Descent(model, start, method).advance().n_passes for model, start in problems])
            for method in ("em", "accelerated")
        )
        print(f"| {name} | {len(problems)} | {plain.mean():.1f} | {fast.mean():.1f} | {np.max(fast / plain):.2f} |")
