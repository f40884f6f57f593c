"""Errors from the variation between independent units, which hold even if the model is wrong."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from emppl.algorithms import Descent
from emppl.algorithms.problem import Matrix
from emppl.errors import ConvergenceWarning, FitError, ModelError
from emppl.graph.levels import Level
from emppl.results.labels import Relabeller
from emppl.results.scores import unit_scores, unit_weights
from emppl.results.uncertainty import Information
from emppl.surrogate import ModelSurrogate
from emppl.surrogate.passes import CORES

# The difference step of the scores, in standard errors.
STEP = 1e-3


def single_unit(root: Level, subject: str) -> str:
    """Why something that needs independent units cannot be had."""
    sites = dict.fromkeys(f.site.name for level in root.descend() for f in level.factors if f.site.role == "observed")
    return (
        f"{subject} needs several independent units, but the data of {', '.join(map(repr, sites))} form a single one, "
        "as one sequence of a chain does."
    )


def sandwich_root(surrogate: ModelSurrogate, information: Information) -> Matrix:
    """A root of ``H⁻¹ B H⁻¹``, where ``B`` is the covariance of the sum of the units' scores (White, 1982)."""
    _require_units(surrogate, "A sandwich error")
    x, root, roots = information.x, information.root, surrogate.graph.roots
    scores = unit_scores(surrogate, x, STEP * root) / STEP
    meat = np.zeros((len(root), len(root)))
    for level, own in zip(roots, np.split(scores, np.cumsum([r.size for r in roots])[:-1], axis=1), strict=True):
        weights = unit_weights(level)
        own = np.where(weights > 0, own, 0.0)
        own -= own @ weights[:, None] / weights.sum()
        meat += (own * weights) @ own.T
    values, vectors = np.linalg.eigh(meat)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0))).T @ root)


def bootstrap(surrogate: ModelSurrogate, information: Information, count: int, rng: np.random.Generator) -> Matrix:
    """Estimates on resampled units, each descended to from the fit's own and labelled like it."""
    _require_units(surrogate, "The bootstrap")

    def refit(rng: np.random.Generator) -> Any:
        descent = Descent(_resampled(surrogate, rng), information.x, "accelerated", tol=1e-9).advance()
        return descent.x if descent.converged else None

    first, *others = rng.spawn(count)
    # The first compiles whatever weights change, which the threads would each do.
    results = [refit(first)]
    with ThreadPoolExecutor(CORES) as threads:
        results += threads.map(refit, others)
    points = [x for x in results if x is not None]
    if len(points) < count:
        message = f"{count - len(points)} of {count} bootstrap fits collapsed or did not converge"
        if len(points) < max(count / 2, 2):
            raise FitError(f"{message}. Use fewer components, or give their spreads a prior.")
        warnings.warn(
            f"{message}. They are left out, so the errors may be too small.", ConvergenceWarning, stacklevel=4
        )
    return Relabeller.of(surrogate, information).aligned(np.array(points))


def _require_units(surrogate: ModelSurrogate, subject: str) -> None:
    for root in surrogate.graph.roots:
        if np.count_nonzero(unit_weights(root)) < 2:
            raise ModelError(f"{single_unit(root, subject)} Use the default errors, from the observed information.")


def _resampled(surrogate: ModelSurrogate, rng: np.random.Generator) -> ModelSurrogate:
    counts = {}
    for root in surrogate.graph.roots:
        weights = unit_weights(root)
        total = max(round(weights.sum()), 1)
        counts[root] = rng.multinomial(total, weights / weights.sum()) * (weights.sum() / total)
    rows = []
    for part in surrogate.parts:
        own = counts[part.root][part.units]
        rows.append(replace(part.rows, weight=own if part.merged is None else np.bincount(part.merged, own)))
    return surrogate.on_rows(rows)
