"""Dividing units by their features alone, which costs far less than asking the model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import entr

from emppl.search.views import Group

# Moves are proposed among this many states to remove, and this many to split.
CANDIDATES = 3
# Cutting a normal distribution at its mean loses this much of the hard-assigned log-likelihood, for each unit.
_NORMAL_LOSS = np.log(2) + np.log(1 - 2 / np.pi) / 2


def cluster(features: Any, weight: Any, size: int, rounds: int, rng: np.random.Generator) -> Any:
    """Labels from k-means++ seeds (Arthur and Vassilvitskii, 2007) and some rounds of k-means."""
    centres, units = _seeds(features, weight, size, rounds, rng), np.arange(len(features))
    # A trace of noise shares ties out.
    noise = 1e-9 * rng.random((len(features), size))
    for number in range(rounds + 1):
        labels = (features @ (2 * centres.T) - (centres**2).sum(1) + noise).argmax(1)
        if number < rounds:
            members = scipy.sparse.coo_array((weight, (labels, units)), (size, len(units)))
            masses = np.bincount(labels, weight, size)[:, None]
            centres = np.where(masses > 0, members @ features / np.maximum(masses, 1e-300), centres)
    return labels


def _seeds(features: Any, weight: Any, size: int, rounds: int, rng: np.random.Generator) -> Any:
    """With many rounds to come, each seed is the best of several draws, which seldom leaves a cluster out."""
    lengths, chances = np.einsum("ij,ij->i", features, features), weight
    centres, nearest = np.empty((size, features.shape[1])), np.full(len(features), np.inf)
    draws = 2 + int(2 * np.log(size)) if rounds > 3 else 1
    for k in range(size):
        ends = chances.cumsum()
        drawn = np.minimum(np.searchsorted(ends, rng.random(draws if k else 1) * ends[-1]), len(ends) - 1)
        distances = np.clip(lengths - 2 * features[drawn] @ features.T + lengths[drawn, None], 0, nearest)
        best = (distances @ weight).argmin()
        centres[k], nearest = features[drawn[best]], distances[best]
        # Without rounds, a gentler preference for far points keeps outliers from being every start's seeds.
        chances = weight * ((nearest if rounds else np.sqrt(nearest)) + 1e-12)
    return centres


def promising_moves(group: Group, responsibilities: Any, rng: np.random.Generator) -> Iterator[tuple[int, int, Any]]:
    """A state that others could stand in for, one that looks like two, and each unit's side of that; the best first."""
    labels = responsibilities.argmax(1)
    halves = [_halves(group.values[labels == k], group.weight[labels == k], rng) for k in range(group.size)]
    removals = np.argsort(_losses(group.weight, responsibilities))[:CANDIDATES].tolist()
    splits = np.argsort([-gain for gain, _, _ in halves])[:CANDIDATES].tolist()
    for i, j in sorted(np.ndindex(CANDIDATES, CANDIDATES), key=sum):
        if removals[i] != splits[j] and i + j < CANDIDATES:
            _, normal, border = halves[splits[j]]
            yield removals[i], splits[j], group.values @ normal > border


def _losses(weight: Any, responsibilities: Any) -> Any:
    """What each state's removal would cost a mixture in log-likelihood, if only its weights were then refitted."""
    top = responsibilities == responsibilities.max(1, keepdims=True)
    # The others' share is added up, since 1 less the largest would be lost in rounding.
    others = np.where(responsibilities > 0.5, (responsibilities * ~top).sum(1, keepdims=True), 1 - responsibilities)
    left = weight @ others / weight.sum()
    return weight.sum() * np.log(left + 1e-300) - weight @ np.log(others + 1e-300)


def _halves(features: Any, weight: Any, rng: np.random.Generator) -> tuple[float, Any, float]:
    """How much better two normals than one fit some units along a line; the line's direction, and where to cut it."""
    found = [(-np.inf, np.zeros(features.shape[1]), 0.0)]
    for _ in range(3 if np.count_nonzero(weight) > 3 else 0):
        side = cluster(features, weight, 2, 3, rng)
        weights = np.array([weight * (side == 0), weight * (side == 1)])
        masses = weights.sum(1)
        if masses.all():
            centres = weights @ features / masses[:, None]
            normal, shares = centres[1] - centres[0], masses / masses.sum()
            ends = centres @ normal
            within = (weights * (features @ normal - ends[:, None]) ** 2).sum() / masses.sum()
            total = within + shares.prod() * (ends[1] - ends[0]) ** 2
            gain = np.log(total / (within + 1e-6 * total + 1e-300) + 1e-300) / 2 - entr(shares).sum() + _NORMAL_LOSS
            found.append((gain * masses.sum(), normal, ends.mean()))
    return max(found, key=lambda each: each[0])
