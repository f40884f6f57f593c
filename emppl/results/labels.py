"""Undoing label switching.

Which axes of which parameters belong to a latent's states is found by trial: an exchange of two states counts only
if it leaves the objective as it is. So unequal priors, fixed cells, orderings and partly observed labels all rule it
out without being known here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from emppl.algorithms.problem import Matrix
from emppl.protocol import Vector
from emppl.results.uncertainty import Information
from emppl.surrogate import ModelSurrogate
from emppl.surrogate.charts import CHARTS
from emppl.surrogate.quantities import free_cells
from emppl.surrogate.space import Space

# In place of an axis: a log-odds between two states changes its sign when they are exchanged.
NEGATE = -1
# The most evaluations in the search for the axes that go with one axis.
BUDGET = 200

# A block's position, and one of its axes.
Axis = tuple[int, int]


class Exchange(NamedTuple):
    """Two states exchanged, as a signed permutation of the coordinates."""

    order: Any
    sign: Any

    def __call__(self, points: Any) -> Any:
        return points[..., self.order] * self.sign

    @property
    def moved(self) -> Any:
        return (self.order != np.arange(len(self.order))) | (self.sign < 0)


@dataclass(frozen=True, eq=False)
class Relabeller:
    """The exchanges under which an objective is symmetric, and the estimate whose labels are wanted."""

    surrogate: ModelSurrogate
    information: Information
    exchanges: list[Exchange]

    @classmethod
    def of(
        cls, surrogate: ModelSurrogate, information: Information, objective: Callable[[Vector], float] | None = None
    ) -> "Relabeller":
        """For the surrogate's own objective, or another on the same coordinates."""
        space, rng = surrogate.space, np.random.default_rng(0)
        # Away from the estimate, where components may be equal or empty by accident.
        x = information.interior + np.minimum(information.scales, 1 + np.abs(information.interior)) * rng.uniform(
            -0.2, 0.2, space.size
        )
        sizes = {site.latent.size for site in space.model.sites if site.latent}
        searches = [_Search(space, objective or (lambda x: surrogate.at(x).objective), x, size) for size in sizes]
        with np.errstate(all="ignore"):
            return cls(surrogate, information, [exchange for search in searches for exchange in search.exchanges()])

    def aligned(self, points: Matrix) -> Matrix:
        """Each point, with states exchanged for as long as that brings it nearer to the estimate."""
        points, target = points.copy(), self._features(self.information.x[None])

        def distance(points: Matrix) -> Any:
            # The logarithm keeps an empty component, whose values are anywhere, from deciding the others' labels.
            return np.log1p((self._features(points) - target) ** 2).sum(1)

        nearest, improving = distance(points), True
        while improving:
            improving = False
            for exchange in self.exchanges:
                other = distance(exchanged := exchange(points))
                nearer = other < nearest
                points[nearer], nearest[nearer] = exchanged[nearer], other[nearer]
                improving |= bool(nearer.any())
        return points

    def _features(self, points: Matrix) -> Any:
        """Coordinates in natural lengths, with probabilities on a scale on which 0 is not infinitely far."""
        coordinates = self.surrogate.space.coordinates
        domains = np.repeat(coordinates.domains, coordinates.sizes)
        features = np.where(domains == "unit", 2 * np.arcsin(np.sqrt(expit(points))), points / self.information.scales)
        for line in self.surrogate.shifts:
            features[:, line] = 2 * np.sqrt(softmax(points[:, line], axis=1))
        return features


class _Search:
    """Finds the exchanges among the states of the latents of one size."""

    def __init__(self, space: Space, objective: Callable[[Vector], float], x: Vector, size: int) -> None:
        self.space, self.objective, self.x, self.size = space, objective, x, size
        self.axes: dict[int, list[Axis]] = {}
        self._budget = 0
        for position in np.argsort([-n for n in space.coordinates.sizes], kind="stable").tolist():
            block = space.blocks[position]
            shape = block.free.shape[: -2 if CHARTS[block.domain].rank == 2 else None]
            own = [axis for axis, length in enumerate(shape) if length == size]
            own += [NEGATE] * (size == 2 and block.domain in ("real", "unit"))
            if own and space.coordinates.sizes[position]:
                self.axes[position] = [(position, axis) for axis in own]

    def exchanges(self) -> Iterator[Exchange]:
        pairs = list(combinations(range(self.size), 2))
        covered: set[Axis] = set()
        for seed in (axis for axes in self.axes.values() for axis in axes if axis[1] != NEGATE):
            for pair in pairs if self.size <= 4 else pairwise(range(self.size)):
                if seed not in covered and (linked := self._linked(seed, pair)):
                    covered.update(linked)
                    each = (self._exchange(linked, other) for other in pairs)
                    yield from (exchange for exchange in each if exchange and self._holds(exchange, self.x))

    def _linked(self, seed: Axis, pair: tuple[int, int]) -> list[Axis] | None:
        """Axes that make a symmetry with `seed`.

        From a point at which the two states are alike, one block after another takes its real values, with whichever
        of its axes keep the symmetry. That tries a sum of choices, where all at once would try their product.
        """
        alike = self.x
        for axis in (axis for axes in self.axes.values() for axis in axes):
            if exchange := self._exchange([axis], pair):
                alike = (alike + exchange(alike)) / 2
        self._budget = BUDGET
        return self._extend(alike, [], [seed[0], *(p for p in self.axes if p != seed[0])], seed, pair)

    def _extend(
        self, x: Vector, chosen: list[Axis], pending: list[int], seed: Axis, pair: tuple[int, int]
    ) -> list[Axis] | None:
        if not pending:
            return chosen
        x, own, part = x.copy(), self.axes[pending[0]], self.space.coordinates.slices[pending[0]]
        x[part] = self.x[part]
        for subset in (subset for count in range(len(own) + 1) for subset in combinations(own, count)):
            axes = [*chosen, *subset]
            if seed in axes and self._budget > 0 and (exchange := self._exchange(axes, pair)):
                self._budget -= 1
                if self._holds(exchange, x) and (found := self._extend(x, axes, pending[1:], seed, pair)):
                    return found
        return None

    def _holds(self, exchange: Exchange, x: Vector) -> bool:
        before, after = self.objective(x), self.objective(exchange(x))
        return bool(abs(after - before) <= 1e-10 * abs(before) < np.inf)

    def _exchange(self, axes: Sequence[Axis], pair: tuple[int, int]) -> Exchange | None:
        """None if it would exchange a free cell with a fixed one."""
        states, size = np.arange(self.size), self.space.size
        states[list(pair)] = pair[::-1]
        raws, sign = self.space.raws(np.arange(size, dtype=float)), np.ones(size)
        numbers = [np.where(free, raw, -1) for free, raw in zip(free_cells(self.space), raws, strict=True)]
        for position, axis in axes:
            if axis == NEGATE:
                sign[self.space.coordinates.slices[position]] = -1
            else:
                numbers[position] = numbers[position].take(states, axis)
        order = self.space.flat(numbers).astype(np.intp)
        return Exchange(order, sign) if (order >= 0).all() else None
