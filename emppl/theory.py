"""The non-asymptotic rates of EM and SPESO (Babanezhad, Kumar and Schmidt), alone or against a fit's history.

``gap`` is ``f(x₀) - f*``. ``L`` is a Lipschitz constant of the surrogates' gradients, ``mu`` a strong-convexity
constant of the surrogates, and ``M`` a Lipschitz constant of the objective's Hessian.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from emppl.protocol import Vector

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

__all__ = [
    "Bounds",
    "Constant",
    "bounds",
    "convex_gap",
    "linear_gap",
    "nonsmooth_iterations",
    "plot_bounds",
    "smooth_iterations",
    "speso_iterations",
]


def _check(gap: float = 0.0, **positive: float | None) -> None:
    if not 0 <= gap < math.inf:
        raise ValueError(f"The gap f(x0) - f* must be finite and 0 or more, not {gap!r}.")
    for name, value in positive.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value!r}.")


def smooth_iterations(*, L: float, gap: float, eps: float) -> int:
    """Iterations within which some iterate has ``|∇f|² ≤ eps``: ``2 L gap / eps``.

    >>> smooth_iterations(L=2, gap=10, eps=0.5)
    80
    """
    _check(gap, L=L, eps=eps)
    return math.ceil(2 * L * gap / eps)


def nonsmooth_iterations(*, mu: float, gap: float, eps: float) -> int:
    """Iterations within which some EM mapping has ``|x - argmin g|² ≤ eps``: ``2 gap / (mu eps)``."""
    _check(gap, mu=mu, eps=eps)
    return math.ceil(2 * gap / (mu * eps))


def speso_iterations(*, M: float, gap: float, gamma: float, inner_iterations: int) -> int:
    """Iterations within which SPESO returns an (ε, γ)-solution, if a descent to ε takes ``inner_iterations``.

    There are at most ``3 M² gap / gamma³`` jumps, and one descent more than there are jumps.
    """
    _check(gap, M=M, gamma=gamma, inner_iterations=inner_iterations)
    return (math.floor(3 * M**2 * gap / gamma**3) + 1) * inner_iterations


def convex_gap(t: int, *, L: float, radius: float) -> float:
    """The bound ``2 L radius² / (t + 4)`` on ``f(x_t) - f*`` for convex ``f``.

    No point with ``f ≤ f(x₀)`` may be farther than ``radius`` from a minimizer.
    """
    _check(L=L, radius=radius)
    return 2 * L * radius**2 / (t + 4)


def linear_gap(t: int, *, L: float, pl: float, gap: float) -> float:
    """The bound ``(1 - pl / L)^t gap`` on ``f(x_t) - f*`` under Polyak-Łojasiewicz: ``|∇f|² ≥ 2 pl (f - f*)``."""
    _check(gap, L=L, pl=pl)
    if pl > L:
        raise ValueError(f"pl={pl!r} cannot exceed L={L!r}.")
    return (1 - pl / L) ** t * gap


class HasHistory(Protocol):
    """A fit, a result of `minimize`, or a descent."""

    @property
    def history(self) -> Mapping[str, Vector]:
        """``objective``, ``grad_norm`` and ``step_norm``, from the start on."""


@dataclass(frozen=True)
class Constant:
    """A constant of a theorem, and whether it was only estimated from the path."""

    name: str
    value: float
    estimated: bool

    def __str__(self) -> str:
        return f"{self.name} ≈ {self.value:.4g} (estimate)" if self.estimated else f"{self.name} = {self.value:.4g}"


@dataclass(frozen=True, eq=False)
class Bounds:
    """What the first ``t`` iterations achieved, beside what the theorems promise, for each ``t`` in ``iteration``."""

    iteration: Vector
    #: The least ``|∇f|²`` at the points stepped from, and its bound ``2 L gap / t``.
    best_gradient: Vector
    gradient_bound: Vector
    #: The least squared step, which for EM is the EM mapping, and its bound ``2 gap / (mu t)``.
    best_step: Vector
    step_bound: Vector
    #: The ``ε²`` for which SPESO's bound on the iterations is ``t``; None without ``M`` and ``gamma``.
    speso_bound: Vector | None
    L: Constant
    mu: Constant
    f_star: Constant

    def table(self) -> "DataFrame":
        """The arrays by iteration. A bound that rests on an estimate says so in its column's name."""
        import pandas as pd

        columns = {
            "best_gradient": self.best_gradient,
            self._marked("gradient_bound", self.L): self.gradient_bound,
            "best_step": self.best_step,
            self._marked("step_bound", self.mu): self.step_bound,
        }
        if self.speso_bound is not None:
            columns[self._marked("speso_bound", self.L)] = self.speso_bound
        return pd.DataFrame(columns, index=pd.Index(self.iteration.astype(int), name="iteration"))

    def is_estimate(self, constant: Constant) -> bool:
        """Whether the bound that uses ``constant`` rests on an estimate."""
        return constant.estimated or self.f_star.estimated

    def _marked(self, name: str, constant: Constant) -> str:
        return f"{name} (estimate)" if self.is_estimate(constant) else name


def bounds(
    fit: HasHistory,
    *,
    L: float | None = None,
    mu: float | None = None,
    f_star: float | None = None,
    M: float | None = None,
    gamma: float | None = None,
) -> Bounds:
    """Set the theorems' bounds beside a history.

    A constant that is not given is estimated: ``f_star`` by the last objective, and ``L`` and ``mu`` by the best values
    for which every step of this path gained what the proofs need. A bound with such constants describes this path, and
    guarantees nothing about another. ``M`` cannot be read from a history; give it with ``gamma`` for SPESO's bound.
    """
    objective, gradient, step = (np.asarray(fit.history[key], float) for key in ("objective", "grad_norm", "step_norm"))
    if len(objective) < 2:
        raise ValueError("The history has no iterations to set the bounds against.")
    if (M is None) != (gamma is None):
        raise ValueError("SPESO's bound needs both M and gamma.")
    if f_star is not None and f_star > objective[-1] + 1e-9 * abs(objective[-1]):
        raise ValueError(f"f_star={f_star!r} is no lower bound: the history reaches {float(objective[-1])!r}.")
    _check(L=L, mu=mu)
    gains, gradients, steps = -np.diff(objective), gradient[:-1] ** 2, step[1:] ** 2
    # A gain that is mostly rounding would make the ratios below arbitrary.
    clear = (gains > 1e-11 * np.abs(objective[:-1])) & (steps > 0)
    if (L is None or mu is None) and not clear.any():
        raise ValueError("No step of the history gained more than rounding, so L and mu must be given.")

    lowest = Constant("f*", float(objective[-1]) if f_star is None else f_star, f_star is None)
    smoothness = Constant("L", L or float(np.max(gradients[clear] / (2 * gains[clear]))), L is None)
    convexity = Constant("μ", mu or float(np.min(2 * gains[clear] / steps[clear])), mu is None)
    gap = max(float(objective[0]) - lowest.value, 0.0)
    t = np.arange(1.0, len(objective))
    gradient_bound = 2 * smoothness.value * gap / t
    speso_bound = None
    if M is not None and gamma is not None:
        speso_bound = gradient_bound * speso_iterations(M=M, gap=gap, gamma=gamma, inner_iterations=1)
    return Bounds(
        iteration=t,
        best_gradient=np.minimum.accumulate(gradients),
        gradient_bound=gradient_bound,
        best_step=np.minimum.accumulate(steps),
        step_bound=2 * gap / (convexity.value * t),
        speso_bound=speso_bound,
        L=smoothness,
        mu=convexity,
        f_star=lowest,
    )


def plot_bounds(fit: HasHistory, **constants: float) -> "Figure":
    """Draw `bounds` on logarithmic axes. A bound that rests on an estimate is dashed."""
    import matplotlib.pyplot as plt

    found = bounds(fit, **constants)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharex=True, layout="constrained")
    panels = [
        (left, "Smooth case", "least squared gradient norm", found.best_gradient, found.gradient_bound, found.L),
        (right, "Non-smooth case", "least squared step", found.best_step, found.step_bound, found.mu),
    ]
    for axes, title, quantity, achieved, promised, constant in panels:
        style = "--" if found.is_estimate(constant) else "-"
        axes.plot(found.iteration, promised, style, color="C1", label=f"bound: {constant},\n{found.f_star}")
        if axes is left and found.speso_bound is not None:
            axes.plot(found.iteration, found.speso_bound, style, color="C2", label="SPESO's bound")
        axes.plot(found.iteration, np.where(achieved > 0, achieved, np.nan), color="C0", label="this fit")
        axes.set(title=title, xlabel="iteration", ylabel=quantity, xscale="log", yscale="log")
        axes.legend(loc="lower left", frameon=False)
    return figure
