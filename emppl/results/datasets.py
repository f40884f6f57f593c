"""Arrays as the labelled groups that ArviZ takes."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from emppl.graph.sites import Model

DRAWS = ("chain", "draw")


def plain(name: str) -> str:
    """A name that xarray and netCDF accept. `handlers.scope` makes slashes, which would be read as paths."""
    return name.replace("/", ".")


class Groups:
    """Collects groups, and names each axis after the user's `dims`, else its plate or scan, else its array."""

    def __init__(
        self, model: Model, coords: Mapping[str, Any] | None, dims: Mapping[str, Sequence[str]] | None
    ) -> None:
        self.records = {site.name: site.record for site in model.sites}
        self.coords = {plain(name): np.asarray(values) for name, values in (coords or {}).items()}
        self.dims = {name: [own] if isinstance(own, str) else list(own) for name, own in (dims or {}).items()}
        self.taken = {*DRAWS, *map(plain, [*self.records, *model.deterministic, *(p.name for p in model.parameters)])}
        if unknown := [name for name in self.dims if plain(name.split("[")[0]) not in self.taken]:
            raise ValueError(f"dims= names {unknown[0]!r}, which is no site of the model.")
        self.sizes: dict[str, int] = {}
        self.groups: dict[str, Any] = {}

    def axes(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Names for the axes of a site's array."""
        names = [f"{plain(name)}_dim_{axis}" for axis in range(len(shape))]
        if record := self.records.get(name):
            for own, axis in (*record.plates, *([("time", record.time_axis)] if record.scan is not None else [])):
                # An array named like a dimension would become its coordinate.
                own = plain(own) + "_dim" * (plain(own) in self.taken)
                if self.sizes.setdefault(own, shape[axis]) == shape[axis] and own not in names:
                    names[axis] = own
        given = [plain(own) for own in self.dims.get(name, [])]
        if len(given) > len(shape) or len(set(given)) < len(given) or self.taken.intersection(given):
            raise ValueError(
                f"dims= gives {name!r} the dimensions {given}, but its shape is {shape}. Give at most one name to each "
                "axis, all different from each other and from the names of sites."
            )
        names[len(names) - len(given) :] = given
        return names

    def add(self, group: str, arrays: Mapping[str, Any], lead: Sequence[str] = (), **attrs: Any) -> None:
        """Add a group of sites' arrays, whose first axes are `lead`."""
        variables = {name: ([*lead, *self.axes(name, a.shape[len(lead) :])], a) for name, a in arrays.items()}
        self.add_labelled(group, variables, **attrs)

    def add_labelled(self, group: str, variables: Mapping[str, tuple[Sequence[str], Any]], **attrs: Any) -> None:
        """Add a group of arrays, each with the names of its axes."""
        import xarray as xr

        dataset = xr.Dataset({plain(name): variable for name, variable in variables.items()})
        coords = {name: self.coords.get(str(name), np.arange(size)) for name, size in dataset.sizes.items()}
        for name, values in coords.items():
            if values.shape != (dataset.sizes[name],):
                raise ValueError(
                    f"coords= gives {name!r} {values.size} labels, but its length is {dataset.sizes[name]}."
                )
        self.groups[group] = dataset.assign_coords(coords).assign_attrs(
            created_at=datetime.now(UTC).isoformat(),
            inference_library="emppl",
            inference_library_version=version("emppl"),
            **attrs,
        )

    def finished(self) -> Any:
        """An `InferenceData` for ArviZ 0.x, and a `DataTree` for later versions."""
        import arviz as az
        import xarray as xr

        tree = xr.DataTree.from_dict(self.groups)
        return az.from_datatree(tree) if hasattr(az, "from_datatree") else tree
