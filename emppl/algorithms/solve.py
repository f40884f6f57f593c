"""One call that runs a method on any majorize-minimize problem and certifies the result."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import ArrayLike

from emppl.algorithms.certificate import Certificate, certify
from emppl.algorithms.driver import Descent, Status
from emppl.algorithms.method import Method
from emppl.algorithms.progress import Progress
from emppl.protocol import Surrogate, Vector


@dataclass(frozen=True, eq=False)
class Result:
    """What `minimize` found. ``n_passes`` leaves out the passes of the certificate."""

    x: Vector
    objective: float
    converged: bool
    status: Status
    n_iter: int
    n_passes: int
    certificate: Certificate
    history: dict[str, Vector] = field(repr=False)


def minimize(
    surrogate: Surrogate,
    x0: ArrayLike,
    method: str | Method[Any] = "accelerated",
    *,
    tol: float | None = None,
    max_iter: int | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Result:
    """Minimize a function through its upper bounds, from one start.

    Args:
        surrogate: Anything whose ``at(x)`` returns a `emppl.protocol.Bound`.
        x0: The start, a flat vector.
        method: A name in `METHODS`, or a configured method.
        tol: The gain still to come at which to stop: per unit of total weight, or relative to the objective if the
            surrogate has no weight. 1e-12 by default; 0 runs exactly ``max_iter`` iterations.
        max_iter: 10,000 by default; 0 only evaluates the start.
        progress: Whether to show a bar; ``"auto"`` shows one after 1.5 seconds.
    """
    with Progress(progress) as bar:
        run = Descent(surrogate, x0, method, tol, max_iter, bar).advance()
    certificate = certify(
        run.problem, run.bound, converged=run.converged, escapes=run.escapes, collapsed=bool(run.collapse)
    )
    return Result(run.x, run.objective, run.converged, run.status, run.n_iter, run.n_passes, certificate, run.history)
