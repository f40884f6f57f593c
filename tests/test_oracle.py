"""The references that the other tests trust agree with SciPy and with each other."""

import jax
import numpy as np
from checks import compilations
from models import gaussian_mixture, gaussian_mixture_terms, hmm, hmm_terms, noise, ragged_hmm, with_gaps
from numpy.testing import assert_allclose, assert_array_equal
from oracle import brute_force, forward, forward_backward, mixture_posterior
from scipy.special import logsumexp, softmax

MIXTURE = {"w": np.array([0.3, 0.7]), "mu": np.array([-1.0, 1.0]), "sd": np.array([0.5, 2.0])}
CHAIN = {
    "initial": MIXTURE["w"],
    "transition": np.array([[0.9, 0.1], [0.4, 0.6]]),
    "mu": MIXTURE["mu"],
    "sd": MIXTURE["sd"],
}


def test_enumeration_of_a_mixture_matches_scipy():
    x = with_gaps([-1.2, 0.3, 0.0, 2.0], 2)
    terms = gaussian_mixture_terms(MIXTURE, x)
    terms[2] = np.log(MIXTURE["w"])
    exact = brute_force(gaussian_mixture, MIXTURE, x, unit="rows")
    assert_allclose(exact.scores, logsumexp(terms, axis=1), atol=1e-12)
    assert_allclose(exact.log_likelihood, logsumexp(terms, axis=1).sum(), rtol=1e-12)
    assert_allclose(exact.marginals["z"], softmax(terms, axis=1), rtol=1e-12)
    assert_array_equal(exact.best["z"], terms.argmax(1))
    assert_allclose(exact.imputed["x"], [-1.2, 0.3, 0.4, 2.0])


def test_row_wise_posterior_matches_scipy():
    x = noise("x", 50)
    scores, responsibilities = mixture_posterior(gaussian_mixture, MIXTURE, x, n_rows=50, k=2)
    assert_allclose(np.log(responsibilities) + scores[:, None], gaussian_mixture_terms(MIXTURE, x), rtol=1e-12)


def test_forward_backward_matches_enumeration():
    y = noise("y", 5)
    exact = brute_force(hmm, CHAIN, y)
    marginals, counts = forward_backward(*hmm_terms(CHAIN, y))
    paths = np.eye(2)[exact.assignments["z"]]
    assert_allclose(forward(*hmm_terms(CHAIN, y)), exact.log_likelihood, rtol=1e-12)
    assert_allclose(marginals, exact.marginals["z"], rtol=1e-12)
    assert_allclose(counts, np.einsum("a,ati,atj->ij", np.exp(exact.log_posterior), paths[:, :-1], paths[:, 1:]))


def test_masked_latents_add_nothing():
    y, lengths = noise("y", 3, 2), [3, 1]
    exact = brute_force(ragged_hmm, CHAIN, y, np.arange(3)[:, None] < lengths, unit="sequences")
    expected = [forward(*hmm_terms(CHAIN, y[:length, i])) for i, length in enumerate(lengths)]
    assert_allclose(exact.scores, expected, rtol=1e-12)
    assert_allclose(exact.log_likelihood, sum(expected), rtol=1e-12)


def test_compilations_are_counted():
    double = jax.jit(lambda x: 2 * x)
    with compilations() as seen:
        double(np.ones(3))
        double(np.zeros(3))
    assert len(seen) == 1
