"""Latents outside plates and in nested ones, long format, and Bayesian networks."""

import os

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_descends, assert_draws_from_posterior, assert_exact, assert_imputes, em_steps, evaluate
from models import noise, real, simplex, with_gaps
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from scipy.special import logsumexp, softmax

import emppl

# Unsorted and uneven, and patient 2 has no rating.
PATIENT, RATER = np.array([3, 0, 1, 0, 3, 3, 1, 0, 3]), np.array([0, 0, 1, 1, 1, 0, 0, 1, 1])
RATING = np.array([0, 1, 2, 1, 1, 0, 2, 0, 2])
N_RANDOM_MODELS = int(os.environ.get("EMPPL_RANDOM_MODELS", "6"))


def nested(y):
    w, within, mu = simplex("w", 2), simplex("within", 2, 3), real("mu", 2, 3)
    with numpyro.plate("schools", y.shape[0], dim=-2):
        school = numpyro.sample("school", dist.Categorical(w))
        with numpyro.plate("pupils", y.shape[1], dim=-1):
            pupil = numpyro.sample("pupil", dist.Categorical(within[school]))
            numpyro.sample("y", dist.Normal(mu[school, pupil], 1.0), obs=y)


def global_latent(y):
    regime = numpyro.sample("regime", dist.Categorical(simplex("w", 3)))
    within, mu = simplex("within", 3, 2), real("mu", 3, 2)
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(within[regime]))
        numpyro.sample("y", dist.Normal(mu[regime, z], 1.0), obs=y)


def raters(y):
    w, confusion = simplex("w", 3), simplex("confusion", 2, 3, 3)
    with numpyro.plate("patients", 4):
        grade = numpyro.sample("grade", dist.Categorical(w))
    with numpyro.plate("ratings", len(y)):
        numpyro.sample("y", dist.Categorical(confusion[RATER, grade[PATIENT]]), obs=y)


def latents_in_both_tables(y):
    w, within, mu = simplex("w", 2), simplex("within", 2, 2), real("mu", 2, 2)
    with numpyro.plate("patients", 4):
        kind = numpyro.sample("kind", dist.Categorical(w))
    with numpyro.plate("visits", len(y)):
        state = numpyro.sample("state", dist.Categorical(within[kind][PATIENT]))
        numpyro.sample("y", dist.Normal(mu[jnp.take(kind, PATIENT), state], 1.0), obs=y)


def diamond(y):
    """A network with a loop, written site by site."""
    with numpyro.plate("rows", len(y)):
        top = numpyro.sample("top", dist.Categorical(simplex("p_top", 2)))
        left = numpyro.sample("left", dist.Categorical(simplex("p_left", 2, 3)[top]))
        right = numpyro.sample("right", dist.Categorical(simplex("p_right", 2, 2)[top]))
        numpyro.sample("y", dist.Categorical(simplex("p_y", 3, 2, 3)[left, right]), obs=y)


STRUCTURES = {
    nested: (with_gaps(noise("y", 2, 3), (0, 1)), "schools"),
    global_latent: (with_gaps(noise("y", 5), 1), None),
    raters: (with_gaps(RATING, 4), None),
    latents_in_both_tables: (with_gaps(noise("y", 9), 4), None),
    diamond: (with_gaps([2, 0, 1], 1), "rows"),
}


@pytest.mark.parametrize("model", STRUCTURES)
def test_structure_matches_enumeration(model):
    y, unit = STRUCTURES[model]
    fit = evaluate(model, y)
    exact = assert_exact(fit, model, y, unit=unit)
    assert_allclose(fit.score_samples().sum(), exact.log_likelihood, rtol=1e-9)
    assert_imputes(fit, exact, "y")
    assert_draws_from_posterior(fit, exact)


def test_long_format_step_is_dawid_skene():
    start = evaluate(raters, RATING)
    terms = np.tile(np.log(start.params["w"]), (4, 1))
    np.add.at(terms, PATIENT, np.log(start.params["confusion"][RATER, :, RATING]))
    r = softmax(terms, axis=1)
    counts = np.einsum("nr,nk,nl->rkl", np.eye(2)[RATER], r[PATIENT], np.eye(3)[RATING])
    assert_allclose(start.score_samples(), logsumexp(terms, axis=1), atol=1e-10)
    assert_allclose(em_steps(raters, RATING).params["confusion"], counts / counts.sum(-1, keepdims=True), rtol=1e-8)


def test_nested_step_pools_the_expected_counts():
    y, _ = STRUCTURES[nested]
    y = np.nan_to_num(y)
    exact = assert_exact(evaluate(nested, y), nested, y)
    school, pupil = np.eye(2)[exact.assignments["school"][..., 0]], np.eye(3)[exact.assignments["pupil"]]
    r = np.einsum("a,ask,aspl->spkl", np.exp(exact.log_posterior), school, pupil)
    counts, fit = r.sum((0, 1)), em_steps(nested, y)
    assert_allclose(fit.params["w"], counts.sum(1) / y.size, rtol=1e-8)
    assert_allclose(fit.params["within"], counts / counts.sum(1, keepdims=True), rtol=1e-8)
    assert_allclose(fit.params["mu"], np.tensordot(y, r) / counts, rtol=1e-8)
    assert_descends(em_steps(nested, y, n=10))


def test_crossed_discrete_latents_are_refused_by_name():
    def blocks(y):
        w, mu = simplex("w", 2), real("mu", 2, 2)
        users, films = numpyro.plate("users", 40, dim=-2), numpyro.plate("films", 40, dim=-1)
        with users:
            taste = numpyro.sample("taste", dist.Categorical(w))
        with films:
            genre = numpyro.sample("genre", dist.Categorical(w))
        with users, films:
            numpyro.sample("y", dist.Normal(mu[taste, genre], 1.0), obs=y)

    with pytest.raises(emppl.ModelError, match="taste") as error:
        evaluate(blocks, noise("y", 40, 40))
    assert error.match("genre")


def random_model(seed):
    """A random network, repeated over the rows of a plate or the steps of a scan, and the arguments to check it."""
    rng = np.random.default_rng(seed)
    is_chain, has_global, n = seed % 2 == 1, rng.random() < 0.4, int(rng.integers(1, 4))
    sizes = {"global": 2} if has_global else {}
    sizes |= {"previous": 2} if is_chain else {}
    parents = {}
    for name, size in {"a": 2, "b": int(rng.integers(2, 4)), "c": 2, "y": None}.items():
        parents[name] = [parent for parent in sizes if rng.random() < 0.6 or (parent, name) == ("previous", "a")]
        sizes[name] = size
    parents["y"] = sorted({*parents["y"], "c"})
    data = {"y": with_gaps(rng.normal(size=n), np.r_[False, rng.random(n - 1) < 0.3])}
    if not is_chain:
        data["c"] = with_gaps(rng.integers(2, size=n), np.r_[True, rng.random(n - 1) < 0.5])
    as_logits = rng.random() < 0.5

    def model(data):
        shapes = {name: [sizes[parent] for parent in parents[name]] for name in parents}
        tables = {name: simplex(f"p_{name}", *shapes[name], sizes[name]) for name in "abc"}
        tables["y"] = real("mu", *shapes["y"])
        shared = {"global": numpyro.sample("global", dist.Categorical(simplex("w", 2)))} if has_global else {}

        def network(previous, row):
            values = shared | {"previous": previous}
            for name, table in tables.items():
                entry = table[tuple(values[parent] for parent in parents[name])]
                if name == "y":
                    fn = dist.Normal(entry, 1.0)
                else:
                    fn = dist.Categorical(logits=jnp.log(entry)) if as_logits else dist.Categorical(entry)
                values[name] = numpyro.sample(name, fn, obs=row.get(name))
            return values["c"], None

        if is_chain:
            scan(network, 0, data)
        else:
            with numpyro.plate("rows", n):
                network(None, data)

    return model, data, () if is_chain else ("c",)


@pytest.mark.parametrize("seed", range(N_RANDOM_MODELS))
def test_random_model_matches_enumeration(seed):
    """Set EMPPL_RANDOM_MODELS to try more."""
    model, data, read = random_model(seed)
    fit = evaluate(model, data)
    assert_imputes(fit, assert_exact(fit, model, data, read=read), "y", *read)
