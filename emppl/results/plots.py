"""Figures. Matplotlib is imported only when one is drawn."""

from collections.abc import Mapping
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from emppl import theory
from emppl.results.states import require_latent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from emppl.results.fit import Fit

MOST_PANELS = 16
# Bands of probabilities are averaged down to at most this many columns.
MOST_COLUMNS = 2000


def convergence(fit: "Fit", constants: Mapping[str, float]) -> "Figure":
    """The history beside the theorems' bounds."""
    figure = theory.plot_bounds(fit, **constants)
    figure.suptitle(f"The winning descent, by method {fit.method!r}", parse_math=False)
    return figure


def starts(table: pd.DataFrame) -> "Figure":
    """Each start's objective above the best, in order."""
    figure, (axes,) = _panels(1, 1, 7, 4)
    finite = table[np.isfinite(table["objective"])].sort_values("objective")
    best = finite["objective"][finite["best"]].min()
    finite = finite.assign(rank=np.arange(1, len(finite) + 1), excess=finite["objective"] - best)
    for (fate, own), marker in zip(finite.groupby("fate", sort=False), "oXs^vDP*", strict=False):
        axes.plot(own["rank"], own["excess"], marker, label=f"{fate} ({len(own)})")
    axes.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    if finite["excess"].abs().max() > 100:
        axes.set_yscale("symlog", linthresh=1)
    # Keeps rounding among starts that agree from filling the figure.
    if finite["excess"].abs().max() < 1:
        axes.set_ylim(-1.1 if finite["excess"].min() < -0.1 else -0.15, 1.1)
    title = f"{table['best'].sum()} of {len(table)} starts reached the best objective"
    axes.set(title=title, xlabel="starts, best first", ylabel="objective above the best")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.legend()
    return figure


def marginals(fit: "Fit", site: str | None, sequence: int) -> "Figure":
    """Stacked bands of probabilities: along time for a chain, else over the cells sorted by their likeliest state."""
    found, sites = fit.marginals(), {own.name: own for own in fit.surrogate.space.model.sites}
    require_latent(found, site, "plot")
    # A single cell, such as a chain's first state, is only drawn if there is nothing else.
    names = [site] if site else [name for name, p in found.items() if p.size > p.shape[-1]][:MOST_PANELS] or [*found]
    bands = [_band(sites[name], found[name], sequence) for name in names]
    figure, panels = _panels(len(names), 1, 9, 2.6)
    for axes, name, (band, label) in zip(panels, names, bands, strict=True):
        edges = np.linspace(0, len(band), min(len(band), MOST_COLUMNS) + 1).astype(int)
        means = np.add.reduceat(band, edges[:-1]) / np.diff(edges)[:, None]
        states = sites[name].latent.lowest + np.arange(band.shape[1])  # type: ignore[union-attr]
        axes.stackplot(edges, np.vstack([means, means[-1:]]).T, labels=map(str, states), step="post", linewidth=0)
        axes.set(xlim=(0, len(band)), ylim=(0, 1), xlabel=label, ylabel="posterior probability")
        axes.set_title(name, parse_math=False)
        axes.legend(
            title="state", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, ncols=ceil(len(states) / 8)
        )
    return figure


def _band(site: Any, probabilities: Any, sequence: int) -> tuple[Any, str]:
    shown = np.broadcast_to(True if site.unmasked is None else site.unmasked, probabilities.shape[:-1])
    if site.record.scan is None:
        rows = probabilities[shown]
        return rows[np.lexsort((-rows.max(1), rows.argmax(1)))], "cells, sorted by their most probable state"
    axis, states = site.record.time_axis, probabilities.shape[-1]
    steps = np.moveaxis(probabilities * shown[..., None], axis, 0).reshape(shown.shape[axis], -1, states)
    if not 0 <= sequence < steps.shape[1]:
        raise ValueError(f"sequence must be from 0 to {steps.shape[1] - 1} for site {site.name!r}, not {sequence!r}.")
    return steps[:, sequence], "step" + f" of sequence {sequence}" * (steps.shape[1] > 1)


def comparison(table: pd.DataFrame) -> "Figure":
    """A histogram of each row's ``draws``, under the estimate and the normal density that its error implies."""
    if table.empty:
        raise ValueError("None of these sites varies in the draws, so there is nothing to plot.")
    shown = table[table.index.isin(table["gap"].abs().nlargest(MOST_PANELS).index)]
    columns = min(len(shown), 3 if len(shown) in (5, 6, 9) else 4)
    figure, panels = _panels(len(shown), columns, 2.8, 2.1)
    for axes, (name, row) in zip(panels, shown.iterrows(), strict=True):
        low, high = np.quantile(row["draws"], [0.001, 0.999])
        counts, edges = np.histogram(row["draws"], 40, (low, high))
        axes.stairs(counts / np.diff(edges) / len(row["draws"]), edges, fill=True, color="C0", alpha=0.45, label="MCMC")
        axes.axvline(row["estimate"], color="C1", label="EM estimate")
        if row["stderr"] > 0:
            z = np.linspace(-3.5, 3.5, 141)
            density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / row["stderr"]
            axes.plot(
                row["estimate"] + z * row["stderr"], density, "--", color="C1", label="normal, by its standard error"
            )
        note = f"gap {row['gap']:+.2f} sd" if row["stderr"] > 0 else row["status"]
        axes.set_title(f"{name}: {note}", fontsize="medium", parse_math=False)
        axes.set_yticks([])
        axes.locator_params(axis="x", nbins=4)
    handles = {
        label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(columns, 3), frameon=False)
    if len(shown) < len(table):
        figure.suptitle(f"The {len(shown)} widest gaps of {len(table)}")
    return figure


def criteria(table: pd.DataFrame) -> "Figure":
    """Information criteria over a grid, with the least of each ringed."""
    figure, (axes,) = _panels(1, 1, 7, 4)
    positions, sound = np.arange(len(table)), table["converged"].to_numpy()
    for name, marker in (("aic", "s"), ("bic", "o"), ("icl", "^")):
        values = np.where(sound, table[name], np.nan)
        (line,) = axes.plot(positions, values, marker=marker, label=name.upper())
        if sound.any():
            least = np.nanargmin(values)
            axes.plot(least, values[least], "o", markersize=14, fillstyle="none", color=line.get_color())
    labels = [str(value) + "\n(no fit)" * (not own) for value, own in zip(table.index, sound, strict=True)]
    axes.set_xticks(positions, labels, parse_math=False)
    axes.set(xlabel=table.index.name, ylabel="criterion (lower is better)")
    axes.legend(frameon=False)
    return figure


def _panels(count: int, columns: int, width: float, height: float) -> tuple["Figure", list[Any]]:
    import matplotlib.pyplot as plt

    rows = ceil(count / columns)
    figure = plt.figure(figsize=(width * columns, height * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
