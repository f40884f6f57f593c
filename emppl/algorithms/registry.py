"""Every method by name."""

from typing import Any

from emppl.algorithms.first_order import FIRST_ORDER, MethodTable, look_up
from emppl.algorithms.method import Method
from emppl.algorithms.speso import SPESO

METHODS: MethodTable = {**FIRST_ORDER, "speso": SPESO}


def resolve_method(method: str | Method[Any]) -> Method[Any]:
    """The method with default settings for a name; a configured method as it is; otherwise a `ValueError`."""
    return look_up(method, METHODS)
