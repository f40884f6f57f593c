"""The first-order methods by name: those that `SPESO` can wrap."""

from collections.abc import Callable, Mapping
from typing import Any

from emppl.algorithms.accelerated import Accelerated
from emppl.algorithms.coordinate import Coordinate
from emppl.algorithms.em import EM
from emppl.algorithms.gd import GD
from emppl.algorithms.gem import GEM
from emppl.algorithms.method import Method
from emppl.algorithms.mirror import Mirror
from emppl.algorithms.proximal import Proximal
from emppl.algorithms.stochastic import Stochastic, VarianceReduced

MethodTable = Mapping[str, Callable[[], Method[Any]]]

FIRST_ORDER: MethodTable = {
    "em": EM,
    "gem": GEM,
    "accelerated": Accelerated,
    "gd": GD,
    "coordinate": Coordinate,
    "stochastic": Stochastic,
    "variance_reduced": VarianceReduced,
    "proximal": Proximal,
    "mirror": Mirror,
}


def look_up(method: str | Method[Any], table: MethodTable) -> Method[Any]:
    """The method with default settings for a name in ``table``; a configured method as it is."""
    if isinstance(method, Method):
        return method
    if isinstance(method, str) and method in table:
        return table[method]()
    names = ", ".join(map(repr, table))
    raise ValueError(f"Unknown method {method!r}. Give one of {names}, or a configured method such as GEM(alpha=1e-4).")
