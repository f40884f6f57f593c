"""Moves from one optimum to the neighbourhood of another, made on responsibilities so that they suit any model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from emppl.protocol import Vector
from emppl.search.starts import Starts, cluster
from emppl.search.views import Group
from emppl.surrogate import ModelBound

# A state with less than this share of the weight, and less than one unit, is dead.
DEAD = 1e-3
_EXCLUDED = -1e12


class Moves:
    """Proposes points near the optimum at `bound`."""

    def __init__(self, starts: Starts, bound: ModelBound) -> None:
        self.starts, self.views, self.rng, self.bound = starts, starts.views, starts.rng, bound
        self.current = self.views.responsibilities(bound)
        self._removals: dict[tuple[int, int], tuple[float, list[Any]]] = {}

    def dead(self) -> list[tuple[int, int]]:
        """The group and state of each component that explains nothing, or has collapsed onto a point or two."""
        found = []
        for number, (group, own) in enumerate(zip(self.views.groups, self.current, strict=True)):
            share, points = group.weight @ own / group.weight.sum(), group.share_of_point @ own
            weak = (share < DEAD) & ((group.weight > 0) @ own < 0.5)
            if self.bound.collapse:
                weak[points.argmin()] = True
            found += [(number, int(state)) for state in np.flatnonzero(weak) if group.values.any()]
        return found

    def revivals(self, number: int, state: int) -> Iterator[Vector]:
        """Give a dead state half of each other state in turn, the most spread out first."""
        rest = self._without(number, state)[1][number]
        for other in np.argsort(-_scatter(self.views.groups[number], rest)):
            if other != state:
                yield self._split(number, state, int(other), "values")

    def draw(self, attempt: int) -> Vector:
        """Take turns at removing one component to split another, and at blurring all of them."""
        if attempt % 3 == 2:
            return self._blur()
        sizes = np.array([group.size - 1.0 for group in self.views.groups])
        number = int(self.rng.choice(len(sizes), p=sizes / sizes.sum()))
        group = self.views.groups[number]
        # Of two states drawn at random, the one that is missed less goes.
        state = min(map(int, self.rng.choice(group.size, 2)), key=lambda state: self._without(number, state)[0])
        rest = self._without(number, state)[1][number]
        # Splitting the state that took its units over redraws the border between two neighbours.
        chances = (
            group.weight * (self.current[number][:, state] if self.rng.random() < 1 / 3 else 1.0)
        ) @ rest + 1e-300
        chances[state] = 0
        other = int(self.rng.choice(group.size, p=chances / chances.sum()))
        return self._split(number, state, other, self.rng.choice(["values", "values", "joint", "extremes"]))

    def _without(self, number: int, state: int) -> tuple[float, list[Any]]:
        """The objective and the responsibilities with one state ruled out."""
        if (number, state) not in self._removals:
            tilts: list[Any] = [None] * len(self.current)
            tilts[number] = np.broadcast_to(
                _EXCLUDED * (np.arange(self.current[number].shape[1]) == state), self.current[number].shape
            )
            bound = self.views.surrogate.at(self.bound.x, self.views.guides(tilts, 1.0))
            self._removals[number, state] = bound.objective, self.views.responsibilities(bound)
        return self._removals[number, state]

    def _split(self, number: int, state: int, other: int, kind: str) -> Vector:
        group, responsibilities = self.views.groups[number], [own.copy() for own in self._without(number, state)[1]]
        own = responsibilities[number]
        if group.values.any():
            side = cluster(
                getattr(group, kind), group.weight * own[:, other] + 1e-300, 2, int(self.rng.choice([0, 3])), self.rng
            )
        else:
            side = self.rng.integers(2, size=len(own))
        own[:, state] += own[:, other] * side
        own[:, other] *= 1 - side
        # A dead state's own parameters may be far from anything, so numerical M-steps begin from the pooled fit.
        base = self.starts.pooled if self.bound.collapse or (number, state) in self.dead() else self.bound.x
        return self.starts.fitted(base, responsibilities, softness=1e-4)

    def _blur(self) -> Vector:
        """Mix in noise, which frees the units that probabilities near 0 had shut out of a state."""
        share = self.rng.choice([0.1, 0.3, 0.6])
        blurred = []
        for own in self.current:
            moved = self.rng.random((len(own), 1)) < share
            blurred.append(np.where(moved, np.eye(own.shape[1])[self.rng.integers(own.shape[1], size=len(own))], own))
        return self.starts.fitted(self.bound.x, blurred)


def _scatter(group: Group, responsibilities: Any) -> Any:
    """Each state's weighted sum of squares."""
    weights = responsibilities * group.weight[:, None]
    sums = weights.T @ group.values
    return weights.T @ (group.values**2).sum(1) - (sums**2).sum(1) / np.maximum(weights.sum(0), 1e-300)
