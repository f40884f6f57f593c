"""Data as users hold it gives the clean result, and bad data a DataError that says where."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from checks import assert_exact, assert_same_fit, em_steps, evaluate
from models import (
    N,
    clusters,
    codes,
    full_mixture,
    gaussian_mixture,
    latent_classes,
    noise,
    positive,
    probability,
    real,
    simplex,
    with_gaps,
)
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


# Data in each role that an array can have. All of it fits in an unsigned byte.
ROLES = {
    "dose": 1 + codes("dose", 120, N),
    "group": codes("group", 128, N),
    "trials": np.full(N, 127),
    "weight": 1 + codes("weight", 100, N),
    "kept": codes("kept", 5, N) > 0,
    "successes": codes("successes", 128, N),
    "size": 1 + codes("size", 120, N),
}


def every_role(dose, group, trials, weight, kept, successes, size):
    w, slope, effect = simplex("w", 2), real("slope", 2), real("effect", 200)
    with numpyro.handlers.scale(scale=weight), numpyro.plate("rows", len(size)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("successes", dist.Binomial(trials, logits=slope[z] * dose / 100), obs=successes)
        with numpyro.handlers.mask(mask=kept):
            numpyro.sample("size", dist.Normal(effect[group] + z, 50.0), obs=size)


def with_dtype(dtype, but=("kept",)):
    return {name: values if name in but else values.astype(dtype) for name, values in ROLES.items()}


def held_in(container):
    return {name: container(values) for name, values in ROLES.items()}


HOLDINGS = {
    "lists": held_in(np.ndarray.tolist),
    "series with labels": held_in(lambda values: pd.Series(values, index=SHUFFLED_INDEX.astype(str))),
    "nullable series": held_in(lambda values: pd.Series(values).convert_dtypes()),
    "arrow series": held_in(lambda values: pd.Series(values).convert_dtypes(dtype_backend="pyarrow")),
    "categorical series": held_in(lambda values: pd.Series(values, dtype="category")),
    "values of nullable series": held_in(pd.array),
    "values of categorical series": held_in(pd.Categorical),
    "xarray": held_in(xr.DataArray),
    "objects": with_dtype(object, but=()),
    "masked arrays": held_in(np.ma.array),
    "read-only and reversed": held_in(lambda values: read_only(values[::-1])[::-1]),
    "unsigned bytes": with_dtype(np.uint8),
    "signed bytes": with_dtype(np.int8),
    "big-endian": with_dtype(">i4"),
    "float32": with_dtype(np.float32, but=("kept", "group")),
}


@pytest.mark.parametrize("name", HOLDINGS)
def test_container_serves_in_every_role_as_new_data_and_in_a_file(name, tmp_path):
    arguments = HOLDINGS[name].values()
    fit, clean = evaluate(every_role, *arguments), evaluate(every_role, *ROLES.values())
    fit.save(tmp_path / "fit.nc")
    loaded = emppl.load(tmp_path / "fit.nc", every_role)
    for scores in (fit.score_samples(), clean.score_samples(*arguments), loaded.score_samples()):
        assert_allclose(scores, clean.score_samples(), rtol=1e-12)


@pytest.mark.parametrize(
    ("role", "values", "cause"),
    [
        ("dose", ROLES["dose"][:, None], r"'successes'.*\(200, 200\)"),
        ("dose", ROLES["dose"][1:], r"'z'.*\(199,\)"),
        ("dose", np.ma.masked_array(ROLES["dose"], np.arange(N) == 137), "'successes', row 137"),
        ("group", ROLES["group"] - 1.0, "astype"),
        ("group", pd.Series(ROLES["group"]).astype(str), "factorize"),
        ("kept", ROLES["kept"].astype(int), "mask.*bool"),
        ("kept", pd.Series(ROLES["kept"], dtype="boolean").shift(), "mask.*bool"),
        ("dose", ROLES["dose"].astype(str), "strings"),
        ("size", [[1.0, 2.0]] + [[3.0]] * (N - 1), "'size'.*different lengths"),
        ("size", ROLES["size"][:, None], r"'size'.*\(200, 1\)"),
        ("weight", np.ma.masked_array(ROLES["weight"], np.arange(N) == 137), "row 137.*weight"),
    ],
    ids=[
        "covariate as a column",
        "short covariate",
        "masked covariate",
        "floats as an index",
        "strings as an index",
        "integers as a mask",
        "gap in a mask",
        "strings as a covariate",
        "ragged rows",
        "observations as a column",
        "masked weight",
    ],
)
def test_unusable_argument_is_explained(role, values, cause):
    with pytest.raises(emppl.DataError, match=cause):
        evaluate(every_role, *(ROLES | {role: values}).values())


@pytest.mark.parametrize("container", [np.uint8, np.int32, lambda values: pd.Series(values, dtype="UInt8")])
def test_arithmetic_on_small_integers_neither_wraps_nor_rounds(container):
    def model(age, income):
        slopes = real("slopes", 3)
        mean = slopes[0] * (age - 50) + slopes[1] * age**2 / 100 + slopes[2] * jnp.log(age)
        with numpyro.plate("rows", N):
            numpyro.sample("income", dist.Normal(mean, 10.0), obs=np.log(income))

    data = ROLES["dose"], ROLES["size"]
    assert_same_fit(evaluate(model, *map(container, data)), evaluate(model, *data), rtol=1e-12)


@pytest.mark.parametrize("convert", [jnp.array, np.asarray, lambda x: np.concatenate([x[:9], x[9:]])])
def test_masked_cells_stay_missing_when_the_model_drops_the_mask(convert):
    masked = np.ma.masked_equal(replaced(X, 137, -999), -999)
    fit = evaluate(lambda x: gaussian_mixture(convert(x)), masked)
    assert_same_fit(fit, evaluate(gaussian_mixture, with_gaps(X, 137)))


def test_frame_with_gaps_serves_every_result(tmp_path):
    def model(table, k):
        w, mu, p = simplex("w", k), real("mu", k), probability("p", k, 2)
        with numpyro.plate("rows", len(table)):
            z = numpyro.sample("z", dist.Categorical(w))
            numpyro.sample("x", dist.Normal(mu[z], 8.0), obs=table["x"])
            numpyro.sample("habits", dist.Bernoulli(p[z]).to_event(1), obs=table[["smoker", "drinker"]])

    plain = pd.DataFrame(
        {"x": with_gaps(X, 3), "smoker": with_gaps(TABLE["smoker"], 7), "drinker": codes("drinker", 2, N)}
    )
    index = pd.MultiIndex.from_product([["north", "south"], pd.date_range("2020", periods=N // 2)])
    frame = plain.astype({"x": "Int16", "smoker": "boolean", "drinker": "category"}).set_axis(index).assign(note="ok")
    selection, expected = (emppl.select(emppl.em(model, starts=1), table, k=[2]) for table in (frame, plain))
    pd.testing.assert_frame_equal(selection.table, expected.table)
    selection.best.save(tmp_path / "fit.nc")
    fit, clean, new = emppl.load(tmp_path / "fit.nc", model), expected.best, frame[::-1]
    assert_allclose(fit.marginals(new, 2)["z"][::-1], clean.marginals()["z"], rtol=1e-9)
    for name, values in clean.impute().items():
        assert_allclose(fit.impute(new, 2)[name][::-1], values, rtol=1e-9)
    observed = fit.to_arviz(log_likelihood=False, posterior_predictive=False).observed_data
    assert_array_equal(observed["x"], plain["x"])
    assert_array_equal(observed["habits"], plain[["smoker", "drinker"]])
