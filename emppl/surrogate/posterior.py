"""The posterior of the latents at given parameters, carried back to the model's own sites."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from emppl.errors import DataError
from emppl.families.base import POSSIBLE
from emppl.graph import checks
from emppl.graph.cells import columns_of
from emppl.graph.factors import Variable
from emppl.graph.sites import Latent
from emppl.protocol import Vector
from emppl.surrogate.compiling import call, compiled
from emppl.surrogate.derived import ModelSurrogate
from emppl.surrogate.expressions import Inputs
from emppl.surrogate.layout import PADDING
from emppl.surrogate.passes import Runner
from emppl.surrogate.sweep import Detail, Guide


class Posterior:
    """Exact inference on a surrogate's data at the point ``x``."""

    def __init__(self, surrogate: ModelSurrogate, x: Vector) -> None:
        self.surrogate, self.x = surrogate, x

    def details(self, mode: str = "guided", rng: np.random.Generator | None = None) -> list[Detail]:
        """Each part's results by row."""
        details: list[Any] = []
        for runner in self.surrogate.runners:
            own = None if rng is None else rng.integers(2**32, size=2, dtype=np.uint32)
            guide = runner.neutral if mode == "guided" and self.surrogate.guided else Guide(1.0, None, own)
            details.append(runner.run(self.x, self.x, mode, guide).detail)
        return details

    def scores(self) -> Any:
        """The log-likelihood of each independent unit."""
        scores = {root: np.zeros(root.size) for root in self.surrogate.graph.roots}
        for part, detail in zip(self.surrogate.parts, self.details(), strict=True):
            scores[part.root][part.units] = part.by_unit(detail.log_likelihood)
        joined = np.concatenate([np.zeros(0), *scores.values()])
        return np.where(joined < POSSIBLE, -np.inf, joined)

    def marginals(self) -> dict[str, Any]:
        """Each latent's probabilities, with its states on a last axis."""
        weights = self._by_site(self.checked(self.details()))
        with np.errstate(invalid="ignore"):
            return {latent.site.name: _normalized(weight, latent) for latent, weight in weights.items()}

    def decode(self) -> dict[str, Any]:
        """The jointly most probable latents."""
        return self._states(self.checked(self.details("max")))

    def draws(self, count: int, rng: np.random.Generator) -> dict[str, Any]:
        """Joint draws of the latents, on a first axis."""
        each = [self._states(self.checked(self.details("draw", rng))) for _ in range(count)]
        return {name: np.stack([draw[name] for draw in each]) for name in each[0]}

    def checked(self, details: list[Detail]) -> list[Detail]:
        """The same results, or a `DataError` for the first row that has probability 0."""
        for runner, detail in zip(self.surrogate.runners, details, strict=True):
            impossible = np.flatnonzero(runner.part.by_unit(detail.log_likelihood) < POSSIBLE)
            if impossible.size:
                raise DataError(
                    f"{self._locate(runner, int(impossible[0]))}: the data has probability 0 under every state. "
                    "Correct or drop the row, or relax the zeros and bounds in the model, init= or fixed= that rule it out."
                )
        return details

    def check_covariates(self) -> None:
        """Raise for an infinite covariate. It is an error only where the likelihood is not finite."""
        for factor in self.surrogate.factors:
            for column in columns_of(factor.args.values()):
                flags = np.isinf(column.array).any(tuple(range(len(factor.box), column.array.ndim)))
                if row := checks.flagged_row(factor, flags):
                    raise DataError(
                        f"Site {factor.site.name!r}, row {row}: a covariate is infinite. Correct or drop the row."
                    )

    def _states(self, details: Sequence[Detail]) -> dict[str, Any]:
        return {latent.site.name: latent.lowest + marks.argmax(-1) for latent, marks in self._by_site(details).items()}

    def _by_site(self, details: Sequence[Detail]) -> dict[Latent, Any]:
        found: dict[Variable, Any] = {}
        for part, detail in zip(self.surrogate.parts, details, strict=True):
            for (variable, rows), blocks in zip(part.variables, detail.posteriors, strict=True):
                laid, real = np.moveaxis(part.by_unit(blocks), 1, -1), rows != PADDING
                found.setdefault(variable, np.zeros((variable.count, variable.latent.size)))[rows[real]] = laid[real]
        sites = [site.latent for site in self.surrogate.graph.model.sites if site.latent]
        results = {latent: np.zeros((*latent.shape, latent.size)) for latent in sites}
        for variable, values in found.items():
            results[variable.latent][variable.region] = values.reshape(*variable.shape, -1)
        return results

    def _locate(self, runner: Runner, position: int) -> str:
        """The site and row that no state explains, or else the unit whose cells rule each other out."""
        part = runner.part
        suspects: dict[str, list[Any]] = {}
        for builder, flags in zip(part.builders, self._impossible_cells(runner, position), strict=True):
            if builder.factor.site.role == "observed":
                cells = np.broadcast_to(builder.placement.cells(), (len(part.units), *builder.placement.extent))[
                    position
                ]
                marked = np.zeros(builder.factor.shape, bool)
                marked.flat[cells[np.broadcast_to(flags, cells.shape) & (cells != PADDING)]] = True
                suspects.setdefault(builder.factor.site.name, []).append(
                    (builder.factor, checks.flagged_row(builder.factor, marked))
                )
        for name, rows in suspects.items():
            for factor, row in rows:
                if row and (factor.gate is None or all(other for _, other in rows)):
                    return f"Site {name!r}, row {row}"
        return f"Site {' and '.join(map(repr, suspects))}, row {part.units[position]}"

    def _impossible_cells(self, runner: Runner, position: int) -> Iterator[Any]:
        part, space = runner.part, self.surrogate.space
        row = position if part.merged is None else part.merged[position]
        fields = [field[row][..., None] for field in part.rows.fields]

        def tables(values: Any, fields: Any, constants: Any) -> list[Any]:
            inputs = [Inputs(values, own, fields) for own in constants]
            terms = zip(part.plan.terms, inputs, strict=True)
            return [term.table(term.prepare(own, own, direct=True), own) for term, own in terms]

        for term, table in zip(
            part.plan.terms,
            call(compiled(tables, optimize=False), space.values(self.x), fields, runner.constants),
            strict=True,
        ):
            table = np.asarray(table) + (0 if term.base is None else fields[term.base.position])
            flags = table.max(tuple(range(len(term.scope))))[..., 0] < POSSIBLE
            yield flags.reshape(flags.shape + (1,) * (len(term.extent) - term.depth))


def _normalized(weights: Any, latent: Latent) -> Any:
    """Cells that are masked have no posterior, and are given equal probabilities."""
    site, total = latent.site, weights.sum(-1, keepdims=True)
    known = (total > 0) & (True if site.unmasked is None else site.unmasked[..., None])
    return np.where(known, weights / total, 1 / latent.size)
