"""Finding closed-form updates by probing how each family's arguments depend on the parameters.

A closed form needs each cell of a canonical argument to follow one cell of a parameter. A few evaluations at chosen
points find that cell, and one at a fresh random point confirms it. That is a proof for analytic functions, so
arguments computed with `max`, `abs`, comparisons and the like are ruled out beforehand. A sharp sigmoid can be flat to
rounding at all of those points, so distant ones must agree as well.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from emppl.errors import ModelError
from emppl.families import Form, Update
from emppl.graph.degrees import is_analytic
from emppl.surrogate.charts import CHARTS
from emppl.surrogate.closed_form import MATRIX_LINKS, Evidence, Rule, closed_updates
from emppl.surrogate.regression import Regression
from emppl.surrogate.space import Space
from emppl.surrogate.terms import Term

NUDGE = 0.25
# A form is confirmed at raw values of these sizes too. Beyond log-odds of 12, 1 - p has too few digits.
REACHES = {Form.LOCATION: (12, 1e6, 1e12), Form.RATE: (12, 40), Form.ODDS: (12,)}
TOLERANCE = 1e-10

# For raw arrays: each term's arguments, and the canonical argument and signature of each of its updates.
Probe = Callable[[Sequence[Any]], list[tuple[dict[str, Any], list[tuple[Any, Any]]]]]


class _Match(NamedTuple):
    """For each cell of an argument, the raw cell that it follows (-1 for none), counting through all blocks."""

    term: int
    update: int
    form: Form
    cells: Any
    slopes: Any = None
    signature: Any = None
    link: str = ""


@dataclass
class Updates:
    """How each block of parameters is updated."""

    rules: list[Rule] = field(default_factory=list)
    # The arrays that the rules need.
    maps: list[Any] = field(default_factory=list)
    numerical: list[int] = field(default_factory=list)
    # Whether one Newton step solves the numerical blocks exactly.
    quadratic: bool = False
    labels: dict[int, str] = field(default_factory=dict)


def find_updates(terms: Sequence[Term], space: Space, probe: Probe) -> Updates:
    """Give every block a closed form if all of its uses allow the same one."""
    return _Matcher(terms, space, probe).updates()


class _Matcher:
    def __init__(self, terms: Sequence[Term], space: Space, probe: Probe) -> None:
        self.terms, self.space, self.probe = terms, space, probe
        self.shapes = space.coordinates.shapes
        self.ends = np.cumsum([0, *(int(np.prod(shape)) for shape in self.shapes)])
        self.size = int(self.ends[-1])
        self.rng = np.random.default_rng(0)
        first, second = self.rng.uniform(-0.5, 0.5, (2, self.size))
        for position, shape in enumerate(self.shapes):
            if CHARTS[space.blocks[position].domain].rank == 2:
                # Large triangular matrices with entries of order 1 are all but singular.
                for point in (first, second):
                    point[self.ends[position] : self.ends[position + 1]] /= shape[-1]
        self.points = [first, second, first + NUDGE, first + NUDGE * np.arange(self.size) / max(self.size, 1)]
        self.results = [probe(self._raws(point)) for point in self.points]
        self._distant: dict[float, list[tuple[Any, Any]]] = {}
        self.values = [space.coordinates.values(self._raws(point), space.cells) for point in self.points[:2]]

    def updates(self) -> Updates:
        free = {position for position, size in enumerate(self.space.coordinates.sizes) if size}
        matches: dict[int, list[_Match | None]] = {position: [] for position in free}
        for number, term in enumerate(self.terms):
            if term.family and term.family.ranks.keys() - {*term.family.known} <= dict(term.arguments).keys():
                self._check(term, self.results[1][number][0])
            found = {name: self._match(number, name) for name, blocks in term.reads if blocks & free}
            for name, match in found.items():
                # Two arguments of one density cannot move in the same stage.
                rivals = [
                    m for other, m in found.items() if m and match and other != name and _stage(m) == _stage(match)
                ]
                for position in dict(term.reads)[name] & free:
                    matches[position].append(None if rivals and name != "value" else match)
        updates = Updates()
        for position in sorted(free):
            solved = self._rule(position, matches[position]) if matches[position] else None
            if solved:
                updates.rules.append(solved[0])
                updates.maps.append(solved[1])
                updates.labels[position] = "closed form"
            elif matches[position]:
                updates.numerical.append(position)
            else:
                updates.labels[position] = "not used by any site"
        linear = self._least_squares(updates.numerical)
        updates.quadratic = bool(linear) and linear == updates.numerical
        for position in updates.numerical:
            users = [term for term in self.terms if any(position in blocks for _, blocks in term.reads)]
            kind = "numerical on sufficient statistics" if all(term.exact for term in users) else "numerical"
            updates.labels[position] = "closed form (weighted least squares)" if position in linear else kind
        return updates

    def _raws(self, point: Any) -> list[Any]:
        return [part.reshape(shape) for part, shape in zip(np.split(point, self.ends[1:-1]), self.shapes, strict=False)]

    @staticmethod
    def _check(term: Term, args: dict[str, Any]) -> None:
        if fault := term.member.fault(args):
            raise ModelError(f"Site {term.site!r}: {fault}.")

    def _match(self, number: int, argument: str) -> _Match | None:
        term = self.terms[number]
        expression = dict(term.arguments).get(argument)
        if expression is None or not is_analytic(expression.program):
            return None
        for position, update in enumerate(closed_updates(term)):
            if update.argument == argument and update.evidence:
                with np.errstate(all="ignore"):
                    match = self._follow(number, position, update)
                if match is not None:
                    return match._replace(signature=self.results[0][number][1][position][1])
        return None

    def _follow(self, number: int, position: int, update: Update) -> _Match | None:
        """Which raw cells the canonical argument of a term's update follows."""

        def canonical(result: Any) -> Any:
            return result[number][1][position][0]

        samples, blocks = [*map(canonical, self.results)], dict(self.terms[number].reads)[update.argument]
        match = partial(_Match, number, position, update.form)
        if update.form is Form.COUNTS:
            cells = self._look_up(samples, self._probabilities(blocks), 0)
            return None if cells is None else match(cells)
        if update.form is Form.COVARIANCE:
            for link in MATRIX_LINKS:
                if (cells := self._look_up(samples, self._matrices(blocks, link), 2)) is not None:
                    return match(cells, link=link)
            return None
        line = self._line(update.form, canonical)
        return None if line is None else match(*line)

    def _line(self, form: Form, canonical: Callable[[Any], Any]) -> tuple[Any, Any] | None:
        """For each cell of an argument, the raw cell in which it is affine, and the slope."""
        first, second, shifted, ramped = map(canonical, self.results)
        moved = first != second
        slopes = np.where(moved, (shifted - first) / NUDGE, 0.0)
        # The ramp nudges each raw cell in proportion to its position.
        positions = np.nan_to_num(np.rint((ramped - first) / (shifted - first) * self.size), posinf=0, neginf=0)
        cells = np.where(moved, positions, -1).clip(-1, self.size - 1).astype(int)

        def fits(point: Any, sample: Any, reach: float) -> Any:
            error = sample - first - slopes * (point - self.points[0])[cells]
            return np.abs(error) <= TOLERANCE * (np.abs(slopes) + np.abs(first)) * reach

        if (moved & ((cells < 0) | ~fits(self.points[1], second, 1))).any():
            return None
        for reach in REACHES[form]:
            for point, result in self._at_distance(reach):
                sample = canonical(result)
                if (np.isfinite(sample + first) & ~fits(point, sample, reach)).any():
                    return None
        halves = np.rint(slopes * 2) / 2
        slopes = np.where(np.abs(slopes - halves) < 5 * TOLERANCE * np.abs(slopes), halves, slopes)
        offset = first - slopes * self.points[0][cells]
        if form is Form.ODDS and (moved & ((np.abs(slopes) != 1) | (np.abs(offset) > TOLERANCE))).any():
            return None
        return cells, slopes

    def _at_distance(self, reach: float) -> list[tuple[Any, Any]]:
        """Two opposite points whose cells are about this large, with what the probe finds there."""
        if reach not in self._distant:
            # Cells that lie close together keep a + z * (b - a) free of cancellation.
            far = reach + self.points[1]
            self._distant[reach] = [(point, self.probe(self._raws(point))) for point in (far, -far)]
        return self._distant[reach]

    def _probabilities(self, blocks: frozenset[int]) -> Iterator[tuple[Any, Any, Any]]:
        """The raw cells of simplexes and of unanchored logits, with their probabilities at two points."""
        for position in blocks:
            domain, pair = self.space.blocks[position].domain, [values[position] for values in self.values]
            if domain == "real" and self.shapes[position] and self.space.cells[position].held is None:
                pair = [CHARTS["simplex"].forward(logits) for logits in pair]
            elif domain != "simplex":
                continue
            yield np.arange(self.ends[position], self.ends[position + 1]), pair[0].ravel(), pair[1].ravel()

    def _matrices(self, blocks: frozenset[int], link: str) -> Iterator[tuple[Any, Any, Any]]:
        """The first raw cell of each matrix that is free as a whole, with the covariance that it stands for."""
        for position in blocks:
            domain, held = self.space.blocks[position].domain, self.space.cells[position].held
            if CHARTS[domain].rank == 2 and (held is None or (held.all((-1, -2)) == held.any((-1, -2))).all()):
                size = self.shapes[position][-1]
                pair = [values[position].reshape(-1, size, size) for values in self.values]
                pair = [MATRIX_LINKS[link](m if domain == "covariance" else m @ m.mT) for m in pair]
                yield np.arange(self.ends[position], self.ends[position + 1], size * size), pair[0], pair[1]

    @staticmethod
    def _look_up(samples: list[Any], candidates: Iterator[tuple[Any, Any, Any]], rank: int) -> Any:
        """Match cells, or whole matrices, by their value at one point, and confirm at another."""
        events = samples[0].shape[samples[0].ndim - rank :]
        fitting = [candidate for candidate in candidates if candidate[1].shape[1:] == events]
        if not fitting:
            return None
        cells, *known = (np.concatenate(parts) for parts in zip(*fitting, strict=True))
        axes = tuple(range(-rank, 0))
        corner: Any = (..., *(0,) * rank)
        order = np.argsort(known[0][corner])
        keys = known[0][corner][order]
        nearest = order[np.searchsorted((keys[1:] + keys[:-1]) / 2, samples[0][corner])]
        moved = (samples[0] != samples[1]).any(axes)
        for sample, table in zip(samples, known, strict=False):
            if (moved & ~(np.abs(sample - table[nearest]).max(axes) <= TOLERANCE * np.abs(sample).max(axes))).any():
                return None
        return np.where(moved, cells[nearest], -1)

    def _rule(self, position: int, found: list[_Match | None]) -> tuple[Rule, Any] | None:
        matches = [match for match in found if match]
        if len(matches) < len(found) or len({(match.form, match.link) for match in matches}) > 1:
            return None
        form, start, end = matches[0].form, self.ends[position], self.ends[position + 1]
        unit = self.shapes[position][-1] ** 2 if form is Form.COVARIANCE else 1
        size = (end - start) // unit
        cells = [np.where((m.cells >= start) & (m.cells < end), (m.cells - start) // unit, size) for m in matches]
        slopes, scale, opposed = [match.slopes for match in matches], None, False
        if form is Form.LOCATION:
            signatures = [0.0 if match.signature is None else match.signature for match in matches]
            whole = all(_is_whole(match, own, size) for match, own in zip(matches, cells, strict=True))
            if not whole or not _agree(cells, signatures, size):
                return None
        elif form is Form.RATE:
            if not _agree(cells, [np.abs(slope) for slope in slopes], size):
                return None
            scale = np.ones(size + 1)
            for own, slope in zip(cells, slopes, strict=True):
                scale[own] = slope
            slopes = [
                np.where(own < size, np.sign(slope * scale[own]), 0.0) for own, slope in zip(cells, slopes, strict=True)
            ]
            opposed, scale = any((slope < 0).any() for slope in slopes), scale[:-1]
        evidence = tuple(Evidence(match.term, match.update) for match in matches)
        return Rule(position, form, matches[0].link, opposed, evidence), (cells, slopes, scale)

    def _least_squares(self, blocks: list[int]) -> list[int]:
        """The blocks that only Gaussian means read, if those are affine in all of them together."""
        uses = [(number, name, reads) for number, term in enumerate(self.terms) for name, reads in term.reads]

        def is_mean(number: int, name: str) -> bool:
            term = self.terms[number]
            expression = term.mean if isinstance(term, Regression) and name == "loc" else dict(term.arguments).get(name)
            linear = any(update.argument == name and update.form is Form.LOCATION for update in closed_updates(term))
            return linear and expression is not None and is_analytic(expression.program)

        linear = [block for block in blocks if all(is_mean(n, name) for n, name, reads in uses if block in reads)]
        if not linear:
            return []
        moving = np.repeat([position in linear for position in range(len(self.shapes))], np.diff(self.ends))
        step = self.rng.uniform(-1, 1, self.size) * moving
        lengths = [2, *(side * reach for reach in REACHES[Form.LOCATION] for side in (1, -1))]
        means = [(number, name) for number, name, reads in uses if reads.intersection(linear)]
        start, unit = self.results[0], self.probe(self._raws(self.points[0] + step))
        for length in lengths:
            result = self.probe(self._raws(self.points[0] + length * step))
            for number, name in means:
                a, b, c = (own[number][0][name] for own in (start, unit, result))
                straight = np.abs(c - a - length * (b - a)) <= TOLERANCE * np.abs([a, b]).max() * abs(length)
                # Far out, a mean that is the logarithm of a positive parameter overflows.
                if not (straight | ((length != 2) & ~np.isfinite(c))).all():
                    return []
        return linear


def _stage(match: _Match) -> bool:
    return match.form is Form.LOCATION


def _agree(cells: list[Any], values: list[Any], size: int) -> bool:
    """Whether all the uses of each cell have the same value."""
    shared = np.zeros(size + 1)
    pairs = [np.broadcast_arrays(own, value) for own, value in zip(cells, values, strict=True)]
    for own, value in pairs:
        shared[own] = value
    return all(
        ((own == size) | (np.abs(shared[own] - value) <= TOLERANCE * np.abs(value))).all() for own, value in pairs
    )


def _is_whole(match: _Match, cells: Any, size: int) -> bool:
    """Correlated coordinates may be averaged only if all of them move, or none."""
    inside = cells < size
    return match.signature is None or bool((inside.all(-1) == inside.any(-1)).all())
