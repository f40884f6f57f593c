"""A progress bar that costs next to nothing until it appears."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Literal, Self

#: Seconds before an ``"auto"`` bar appears.
PATIENCE = 1.5
_REDRAW_INTERVAL = 0.1


class Progress:
    """Counts the iterations of any number of descents. Close it, or use it as a context manager.

    Args:
        show: ``True``, ``False``, or ``"auto"`` to appear once the work has taken 1.5 seconds.
        label: The text before the count; may be reassigned as the work moves on.
    """

    def __init__(self, show: bool | Literal["auto"] = "auto", label: str = "emppl") -> None:
        if show not in (True, False, "auto"):
            raise ValueError(f"progress must be True, False or 'auto', not {show!r}.")
        self.label = label
        self.n_iter = 0
        #: Called with a descent when it has begun, and after each of its steps.
        self.observer: Callable[[Any], None] | None = None
        self._next_draw = monotonic() + {True: 0.0, False: float("inf"), "auto": PATIENCE}[show]
        self._objective = float("nan")
        self._bar: Any = None

    def update(self, objective: float) -> None:
        """Count one iteration that reached ``objective``."""
        self.n_iter += 1
        self._objective = objective
        if monotonic() >= self._next_draw:
            self._draw()
            self._next_draw = monotonic() + _REDRAW_INTERVAL

    def _draw(self) -> None:
        if self._bar is None:
            # Not tqdm.auto, which warns in a notebook that lacks widgets.
            from tqdm import tqdm

            self._bar = tqdm(desc=self.label, initial=self.n_iter, unit=" iterations", mininterval=0, miniters=0)
        self._bar.set_description_str(self.label, refresh=False)
        self._bar.set_postfix_str(f"objective={self._objective:.10g}", refresh=False)
        self._bar.update(self.n_iter - self._bar.n)

    def close(self) -> None:
        """Leave the final count on the screen, if the bar ever appeared."""
        if self._bar is not None:
            self._draw()
            self._bar.close()
            self._bar = None
        self._next_draw = float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
