"""What must hold for every model, on seeded random ones. Set EMPPL_RANDOM_MODELS to try more."""

import itertools
import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from checks import assert_descends, assert_exact, evaluate
from designs import Channel, Design
from numpy.testing import assert_allclose

import emppl

UNITS = 150
MONOTONE = ["em", "gem", "accelerated", "speso", "coordinate", "proximal", "gd"]
ON_STATISTICS = ["stochastic", "variance_reduced", "mirror"]


def seeds(*quick):
    """The default seeds give models that compile quickly."""
    count = os.environ.get("EMPPL_RANDOM_MODELS")
    return pytest.mark.parametrize("seed", range(int(count)) if count else quick)


@cache
def fitted(seed):
    design = Design.random(seed)
    data = design.simulate(UNITS)
    return design, data, emppl.em(design.model).fit(data)


def relabelled(values, order):
    """Parameters or their errors with the components in another order. Tied spreads have no axis of components."""
    moved = {name: value[order] if value.ndim == 2 or name == "w" else value for name, value in values.items()}
    return moved | {name: moved[name][:, order] for name in moved.keys() & {"transition"}}


def assert_equivalent(fit, reference, *, factors=None, origins=None, log_jacobian=0.0):
    """The fits agree up to labels, once the reference is multiplied by `factors` and moved by `origins`."""
    factors, origins = factors or {}, origins or {}
    params = {name: value * factors.get(name, 1) + origins.get(name, 0) for name, value in reference.params.items()}
    stderr = {name: value * factors.get(name, 1) for name, value in reference.stderr.items()}
    assert_allclose(fit.log_likelihood + log_jacobian, reference.log_likelihood, atol=1e-5, rtol=0)
    assert (fit.n_parameters, fit.n_obs, fit.converged) == (reference.n_parameters, reference.n_obs, True)
    assert fit.certificate.kind == reference.certificate.kind
    order = min(
        map(list, itertools.permutations(range(len(params["w"])))),
        key=lambda order: np.abs(fit.params["y0_centre"][order] - params["y0_centre"]).sum(),
    )
    for name, value in relabelled(fit.stderr, order).items():
        assert_allclose(value, stderr[name], rtol=5e-3, err_msg=name)
    for name, value in relabelled(fit.params, order).items():
        assert not (np.abs(value - params[name]) > 5e-3 * stderr[name]).any(), name


@seeds(32, 34, 36)
def test_small_model_matches_enumeration(seed):
    design = Design.random(seed)
    design = replace(design, spelling=design.spelling - {"mixture distribution"})
    data = design.simulate(3, length=2)
    fit = evaluate(design.model, data, at=design.truth)
    assert_exact(fit, design.model, data)
    assert_allclose(fit.score_samples(), design.scores(design.truth, data), rtol=1e-6, atol=1e-9)


@seeds(30)
def test_default_fit_is_the_optimum_beside_the_truth(seed):
    design, data, fit = fitted(seed)
    assert_allclose(fit.score_samples(), design.scores(fit.params, data), rtol=1e-6, atol=1e-9)
    assert fit.converged
    assert fit.log_likelihood > emppl.em(design.model, init=design.truth).fit(data).log_likelihood - 1e-6
    assert fit.n_parameters == sum(value.size for value in fit.params.values()) - 1 - design.k * (
        design.layout == "chain"
    )


@seeds(30)
def test_standard_errors_give_the_curvature_of_scipys_likelihood(seed):
    """Any unit combination of the covariance's square root has curvature 1, and its rows add up to the errors."""
    design, data, fit = fitted(seed)
    space, x, root = emppl.em(design.model).surrogate(data).space, fit.information.x, fit.information.root
    for mix in np.random.default_rng(seed).normal(size=(3, len(root))):
        step = 0.01 * mix @ root / np.linalg.norm(mix)
        below, at, above = (design.scores(space.params(x + sign * step), data).sum() for sign in (-1, 0, 1))
        assert_allclose(2 * at - below - above, 0.01**2, rtol=2e-3)
    ends = [(space.params(x + 1e-4 * row), space.params(x - 1e-4 * row)) for row in root]
    for name, stderr in fit.stderr.items():
        expected = np.linalg.norm([(above[name] - below[name]) / 2e-4 for above, below in ends], axis=0)
        assert_allclose(stderr[np.isfinite(stderr)], expected[np.isfinite(stderr)], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("method", MONOTONE + ON_STATISTICS)
@seeds(30)
def test_no_method_loses_likelihood(seed, method):
    """A rise would end the descent early, and leave no trace in its history."""
    design = Design.random(seed)
    data = design.simulate(UNITS)
    start = {name: value * 0.7 + value.mean(0) * 0.3 for name, value in design.truth.items()}
    try:
        fit = emppl.em(design.model, method=method, init=start, tol=0, max_iter=6).fit(data)
    except emppl.ModelError as error:
        assert method in ON_STATISTICS and "'y" in str(error)
        return
    assert fit.n_iter == 6
    assert_descends(fit)
    ends = [-design.scores(params, data).sum() for params in (start, fit.params)]
    assert_allclose(fit.history["objective"][[0, -1]], ends, rtol=1e-7)
    assert ends[1] < ends[0]


@seeds(30)
def test_order_of_the_rows_changes_nothing(seed):
    design, data, fit = fitted(seed)
    order = np.random.default_rng(seed).permutation(UNITS)
    shuffled = emppl.em(design.model).fit(design.units(data, order))
    assert_equivalent(shuffled, fit)
    assert_allclose(shuffled.score_samples(), fit.score_samples()[order], atol=1e-3)


@seeds(30)
def test_units_change_the_fit_only_by_that_change(seed):
    design, data, fit = fitted(seed)
    rng = np.random.default_rng(seed)
    x_unit, factors, origins, log_jacobian = 10 ** rng.uniform(-4, 4), {}, {}, 0.0
    moved = data | {"x": data["x"] * x_unit}
    for channel in design.channels:
        name, real = channel.name, channel.family.domain == "real"
        unit = 1.0 if channel.family.discrete or channel.family.domain == "unit" else 10 ** rng.uniform(-6, 6)
        origins[f"{name}_centre"] = origin = real * unit * rng.normal(0, 1000)
        moved[name] = data[name] * unit + origin
        log_jacobian += np.log(unit) * np.isfinite(data[name]).sum()
        factors |= {f"{name}_centre": unit, f"{name}_spread": unit**real, f"{name}_slope": unit**real / x_unit}
    other = emppl.em(design.model).fit(moved)
    assert_equivalent(other, fit, factors=factors, origins=origins, log_jacobian=log_jacobian)


@seeds(30)
def test_weights_are_repeated_units(seed):
    design, data, _ = fitted(seed)
    weight = np.random.default_rng(seed).integers(1, 4, UNITS)
    repeated = design.units(data, np.repeat(np.arange(UNITS), weight))
    assert_equivalent(emppl.em(design.model).fit(data | {"weight": weight}), emppl.em(design.model).fit(repeated))


@seeds(30)
def test_spelling_changes_nothing(seed):
    design, data, fit = fitted(seed)
    assert_equivalent(emppl.em(design.respelled().model).fit(data), fit)


@seeds(36)
def test_mixture_distribution_is_the_explicit_latent(seed):
    design = replace(Design.random(seed), layout="rows")
    first = design.channels[0]
    design = replace(design, channels=(replace(first, kind=first.kind.replace("binomial", "poisson"), width=1),))
    data, word = design.simulate(UNITS), {"mixture distribution"}
    implicit, explicit = (replace(design, spelling=words) for words in (design.spelling | word, design.spelling - word))
    assert_equivalent(emppl.em(implicit.model).fit(data), emppl.em(explicit.model).fit(data))


@pytest.mark.parametrize(("unit", "origin"), [(1.0, -100.0), (1e4, 0.0)])
def test_declared_values_far_from_the_data_change_nothing(unit, origin):
    """At the declared values, Gumbel's density of these data is astronomically small."""
    design = Design(0, "rows", 2, (Channel("y0", "gumbel", 1, regression=False, tied=False),), missing=0)
    data = design.simulate(UNITS)
    fit, moved = (emppl.em(design.model).fit(data | {"y0": y}) for y in (data["y0"], data["y0"] * unit + origin))
    factors = {"y0_centre": unit, "y0_spread": unit}
    assert_equivalent(moved, fit, factors=factors, origins={"y0_centre": origin}, log_jacobian=UNITS * np.log(unit))
