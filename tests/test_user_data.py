"""Data as users hold it gives the clean result, and bad data a DataError that says where."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import assert_exact, assert_same_fit, em_steps, evaluate
from models import N, clusters, codes, full_mixture, gaussian_mixture, latent_classes, noise, positive, real, simplex
from numpy.testing import assert_allclose, assert_array_equal

import emppl

X = np.round(8 * clusters([0, 3]))  # Whole numbers, which every container holds exactly.
ANSWERS = codes("answers", 3, 30, 1)
TABLE = {"age": noise("age", N), "smoker": codes("smoker", 2, N), "visits": codes("visits", 6, N)}
SHUFFLED_INDEX = np.argsort(noise("index", N)) + 7


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def replaced(values, row, value):
    values = values.astype(type(value) if isinstance(value, float) else values.dtype)
    values[row] = value
    return values


def survey(table):
    w, logit, rate = simplex("w", 2), real("logit", 2), positive("rate", 2)
    age = np.asarray(table["age"] - table["age"].mean())
    with numpyro.plate("rows", len(age)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("smoker", dist.Bernoulli(logits=logit[z] * age), obs=table["smoker"])
        numpyro.sample("visits", dist.Poisson(rate[z]), obs=table["visits"])


CONTAINERS = {
    "list": X.tolist(),
    "integers": X.astype(np.int16),
    "float32": X.astype(np.float32),
    "series": pd.Series(X, index=SHUFFLED_INDEX),
    "nullable series": pd.Series(X).astype("Int64"),
    "masked array": np.ma.masked_invalid(X),
    "read-only": read_only(X),
    "strided": X.repeat(2)[::2],
    "jax": jnp.asarray(X.copy()),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_does_not_change_the_fit(name):
    start = {"w": np.array([0.5, 0.5]), "mu": np.array([0.0, 20.0]), "sd": np.array([8.0, 8.0])}
    fit, clean = (em_steps(gaussian_mixture, x, n=3, init=start) for x in (CONTAINERS[name], X))
    assert_same_fit(fit, clean, rtol=1e-11)
    assert_allclose(fit.score_samples(), clean.score_samples(), rtol=1e-11)


@pytest.mark.parametrize(
    "dtypes",
    [{"smoker": bool}, {"smoker": float, "visits": float}, {"smoker": "boolean", "visits": "category"}],
    ids=["booleans", "whole floats", "nullable and categorical"],
)
def test_data_frame_gives_the_fit_of_its_arrays(dtypes):
    frame = pd.DataFrame(TABLE, index=SHUFFLED_INDEX).astype(dtypes)
    assert_same_fit(em_steps(survey, frame, n=2), em_steps(survey, TABLE, n=2))


def test_model_may_compute_with_concrete_data():
    def model(y):
        w, probs = simplex("w", 2), simplex("probs", 2, int(jnp.max(y)) + 1)
        with numpyro.plate("rows", int((~np.isnan(y)).sum())):
            numpyro.sample("y", dist.Categorical(probs[numpyro.sample("z", dist.Categorical(w))]), obs=y)

    y = ANSWERS[:, 0]
    fit = evaluate(model, y)
    assert_allclose(fit.score_samples(), np.log(fit.params["w"] @ fit.params["probs"])[y], rtol=1e-10)


@pytest.mark.parametrize(("n", "k", "d"), [(1, 2, 2), (4, 1, 1), (3, 3, 3)])
def test_tiny_and_equal_sizes_keep_their_shapes(n, k, d):
    x = noise("x", n, d)
    fit = evaluate(full_mixture, x, k)
    assert {name: value.shape for name, value in fit.params.items()} == {"w": (k,), "mu": (k, d), "cov": (k, d, d)}
    assert fit.score_samples().shape == (n,)
    assert_exact(fit, full_mixture, x, k, unit="rows")


def test_no_rows_is_an_error():
    with pytest.raises(emppl.DataError, match=r"rows|empty"):
        emppl.em(gaussian_mixture).fit(np.empty(0))


@pytest.mark.parametrize(
    ("site", "value"), [("visits", -1), ("visits", 2.5), ("visits", np.inf), ("smoker", 2), ("smoker", 0.5)]
)
def test_value_outside_the_support_names_site_and_row(site, value):
    with pytest.raises(emppl.DataError, match=site) as error:
        emppl.em(survey).fit(TABLE | {site: replaced(TABLE[site], 137, value)})
    assert error.match(r"\b137\b")


def test_infinite_observation_names_the_row():
    with pytest.raises(emppl.DataError, match=r"\b137\b"):
        emppl.em(gaussian_mixture).fit(replaced(X, 137, -np.inf))


@pytest.mark.parametrize("container", [np.array, pd.Series])
def test_strings_are_an_error(container):
    with pytest.raises(emppl.DataError, match="smoker"):
        emppl.em(survey).fit(TABLE | {"smoker": container(["no", "yes"] * (N // 2))})


def test_row_that_no_state_can_produce_names_site_and_row():
    never_the_last = np.broadcast_to([np.nan, np.nan, np.nan, 0.0], (2, 1, 4))
    with pytest.raises(emppl.DataError, match="answers") as error:
        emppl.em(latent_classes, fixed={"probs": never_the_last}).fit(replaced(ANSWERS, 17, 3))
    assert error.match(r"\b17\b")


def test_unseen_code_is_impossible_unless_a_prior_smooths_it():
    new = replaced(ANSWERS, 17, 3)
    bare, smoothed = em_steps(latent_classes, ANSWERS, n=3), em_steps(latent_classes, ANSWERS, 4, 2.0, n=3, init=None)
    assert_array_equal(np.flatnonzero(~np.isfinite(bare.score_samples(new))), [17])
    assert bare.score_samples(new)[17] == -np.inf
    assert np.isfinite(smoothed.score_samples(new, 4, 2.0)).all()
    with pytest.raises(emppl.DataError, match=r"\b7\b"):
        bare.score_samples(replaced(ANSWERS, 17, 7))


def test_codes_from_one_say_how_to_recode():
    with pytest.raises(emppl.DataError, match=r"(?i)subtract|recode|- 1"):
        emppl.em(latent_classes).fit(ANSWERS + 1, 3)


def test_signed_labels_say_how_to_recode():
    with pytest.raises(emppl.DataError, match=r"(?i)recode|> 0|\+ 1"):
        emppl.em(survey).fit(TABLE | {"smoker": 2 * TABLE["smoker"] - 1})


@pytest.mark.parametrize("indexed", ["parameter", "latent"])
def test_data_index_out_of_range_is_never_clamped(indexed):
    def model(group, y):
        w, mu = simplex("w", 3), real("mu", 3)
        with numpyro.plate("groups", 3):
            z = numpyro.sample("z", dist.Categorical(w))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mu[z[group] if indexed == "latent" else group], 1.0), obs=y)

    with pytest.raises(emppl.DataError, match=r"\b3\b"):
        evaluate(model, np.array([1, 2, 3, 1]), noise("y", 4))
