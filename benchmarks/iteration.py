"""Milliseconds for one EM iteration, beside the packages that hand-code the same model. All in float64.

Arguments select workloads by a part of their name.
"""

import logging
import sys
import warnings
from functools import partial

import jax
import models
import numpy as np
from dynamax.hidden_markov_model import DiagonalGaussianHMM
from hmmlearn.hmm import GaussianHMM
from sklearn.mixture import GaussianMixture
from stepmix import StepMix
from timing import header, per_iteration, row

import emppl


def ours(model, data, k, init):
    estimator = emppl.em(model, method="em", init=init, tol=0, progress=False)

    def run(iterations):
        assert estimator.options(max_iter=iterations).fit(data, k).n_iter == iterations

    return run


def gaussian(n, d, k, kind):
    x = models.clusters(n, d, k)
    init = {"w": np.full(k, 1 / k), "mu": x[:k]}
    init |= {"cov": np.tile(np.eye(d), (k, 1, 1))} if kind == "full" else {"sd": np.ones((k, d))}

    def scikit_learn(iterations):
        precisions = init.get("cov", init.get("sd"))
        starts = {"weights_init": init["w"], "means_init": init["mu"], "precisions_init": precisions}
        GaussianMixture(
            k, covariance_type=kind, tol=0, max_iter=iterations, init_params="random_from_data", **starts
        ).fit(x)

    model = models.full_mixture if kind == "full" else models.diagonal_mixture
    return ours(model, x, k, init), {"scikit-learn": scikit_learn}


def bernoulli(n, d, k):
    x = models.binary_classes(n, d, k)
    init = {"w": np.full(k, 1 / k), "p": np.random.default_rng(0).uniform(0.3, 0.7, (k, d))}

    def stepmix(iterations):
        StepMix(k, measurement="binary", max_iter=iterations, abs_tol=0, random_state=0, progress_bar=0).fit(x)

    return ours(models.bernoulli_mixture, x, k, init), {"StepMix": stepmix}


def chain(sequences, steps, k):
    y = models.regimes(steps, sequences, k)
    init = {
        "initial": np.full(k, 1 / k),
        "transition": models.sticky(k),
        "mu": 2.0 * np.arange(k) + 0.5,
        "sd": np.ones(k),
    }

    def hmmlearn(iterations):
        peer = GaussianHMM(k, n_iter=iterations, tol=-np.inf, init_params="", implementation="scaling")
        peer.startprob_, peer.transmat_ = init["initial"], init["transition"]
        peer.means_, peer.covars_ = init["mu"][:, None], np.ones((k, 1))
        peer.fit(y.T.reshape(-1, 1), [steps] * sequences)

    with jax.enable_x64(True):
        peer, emissions = DiagonalGaussianHMM(k, 1), jax.numpy.asarray(y.T[..., None])
        start, properties = peer.initialize(
            initial_probs=jax.numpy.asarray(init["initial"]),
            transition_matrix=jax.numpy.asarray(init["transition"]),
            emission_means=jax.numpy.asarray(init["mu"][:, None]),
            emission_scale_diags=jax.numpy.ones((k, 1)),
        )
        state = peer.initialize_m_step_state(start, properties)

    # The step of `fit_em`, which would compile it again on every call.
    @jax.jit
    def step(params, emissions):
        statistics, _ = jax.vmap(partial(peer.e_step, params))(emissions)
        return peer.m_step(params, properties, statistics, state)[0]

    def dynamax(iterations):
        with jax.enable_x64(True):
            params = start
            for _ in range(iterations):
                params = step(params, emissions)
            jax.block_until_ready(params)

    return ours(models.hmm, y, k, init), {"hmmlearn": hmmlearn, "dynamax": dynamax}


WORKLOADS = {
    "Gaussian mixture, 2^20 × 1, K=4": partial(gaussian, 2**20, 1, 4, "diag"),
    "Gaussian mixture, 2^18 × 2, K=8, full": partial(gaussian, 2**18, 2, 8, "full"),
    "Gaussian mixture, 2^17 × 16, K=16, full": partial(gaussian, 2**17, 16, 16, "full"),
    "Gaussian mixture, 2^17 × 64, K=32, diagonal": partial(gaussian, 2**17, 64, 32, "diag"),
    "Gaussian mixture, 2^15 × 64, K=8, full": partial(gaussian, 2**15, 64, 8, "full"),
    "Bernoulli mixture, 10^5 × 30, K=6": partial(bernoulli, 10**5, 30, 6),
    "HMM, 1 × 200,000, K=4": partial(chain, 1, 200_000, 4),
    "HMM, 1 × 100,000, K=16": partial(chain, 1, 100_000, 16),
    "HMM, 2000 × 100, K=4": partial(chain, 2000, 100, 4),
    "HMM, 200 × 500, K=16": partial(chain, 200, 500, 16),
}


def main(words):
    warnings.simplefilter("ignore")
    logging.disable()
    header("Workload", "emppl, ms", "Peers, ms", "Times the fastest peer")
    for name, workload in WORKLOADS.items():
        if not words or any(word in name for word in words):
            run, peers = workload()
            own = per_iteration(run, 30)
            others = {peer: per_iteration(other, 5, repeats=2) for peer, other in peers.items()}
            shown = ", ".join(f"{peer} {1e3 * time:.0f}" for peer, time in others.items())
            row(name, f"{1e3 * own:.1f}", shown, f"{min(others.values()) / own:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
