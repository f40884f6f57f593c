"""A saved fit, joined to its model again."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from emppl.algorithms import Certificate
from emppl.errors import ModelError
from emppl.protocol import Vector
from emppl.results import storage
from emppl.results.fit import Fit
from emppl.results.specification import Specification
from emppl.surrogate import ModelSurrogate

# Constants that a model computes in float32 may differ by this much between machines.
TOLERANCE = 1e-7


def load(path: str | os.PathLike[str], model: Callable[..., Any]) -> Fit:
    """The fit that `Fit.save` wrote. A file holds no code, so it takes the model too, plain or decorated.

    Raises:
        DataError: If the file is damaged, or holds no fit.
        ModelError: If the model does not give the saved objective at the saved estimate.
    """
    if not callable(model):
        raise TypeError(f"load takes a path and then the model, which is a function, not {type(model).__name__}.")
    content = storage.read(path)
    specification = Specification(model, **{name: content[name] for name in storage.OPTIONS})

    def wrong(cause: str) -> ModelError:
        return ModelError(
            f"{os.fspath(path)!r} is a fit of {content['model']}, and this is another model: {cause}. "
            "Pass the model as it was when fitted."
        )

    try:
        surrogate = specification.surrogate((content["args"], content["kwargs"]))
    except Exception as error:
        raise wrong(f"it fails on the saved arguments ({type(error).__name__}: {error})") from error
    space = surrogate.space
    shapes = {p.name: [space.blocks[position].value.shape for position in p.positions] for p in space.model.parameters}
    saved = {name: [leaf.shape for leaf in leaves] for name, leaves in content["params"].items()}
    if differing := [name for name in saved | shapes if saved.get(name) != shapes.get(name)]:
        raise wrong(f"the parameters {', '.join(map(repr, differing))} are not in both with the same shape")
    try:
        content["x"] = _coordinates(surrogate, content["x"], content["params"])
    except ModelError as error:
        raise wrong("the saved estimate breaks its constraints") from error
    with np.errstate(all="ignore"):
        bound = surrogate.at(content["x"])
    # At a collapse, the objective is rounding error.
    for name in () if content["certificate"]["kind"] == "degenerate" else ("log_likelihood", "objective"):
        if not np.isclose(getattr(bound, name), content[name], TOLERANCE, TOLERANCE):
            raise wrong(f"its {name} at the estimate is {getattr(bound, name):.6f}, not {content[name]:.6f}")
    results = {name: content[name] for name in storage.RESULTS}
    return Fit(specification, surrogate, **results, _certify=lambda: Certificate(**content["certificate"]))


def _coordinates(surrogate: ModelSurrogate, x: Vector, params: dict[str, list[Any]]) -> Vector:
    """The saved coordinates if they still stand for the saved parameters, which are what the format promises."""
    space = surrogate.space
    values = {p.name: p.structure.unflatten(params[p.name]) for p in space.model.parameters}
    if len(x) == space.size:
        pairs = zip(jax.tree.leaves(space.params(surrogate.snapped(x))), jax.tree.leaves(values), strict=True)
        if all(np.allclose(a, b, 1e-12, 0, equal_nan=True) for a, b in pairs):
            return x
    return space.exactly(values)
