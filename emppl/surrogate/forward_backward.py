"""The forward-backward recursions in scaled probabilities, which answer NaN where they would not be exact.

Possible states are never let underflow: they are held at `TINY`. That overstates them, so the result is right
whenever the posterior gives the held states no weight, which the backward pass checks.

A long chain is cut into pieces that run side by side. Each starts from a guess, and the guesses are replaced by the
ends of their neighbours until they agree, which they soon do if the chain forgets its past.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from emppl.families.base import IMPOSSIBLE, POSSIBLE
from emppl.families.elementary import log_of_positive
from emppl.surrogate.tables import fold

TINY = 1e-200
# Sequences that should run side by side, and the fewest steps that make a piece worth its warm-up.
LANES, SHORTEST_PIECE, WARM_UP = 128, 512, 96
MOST_SWEEPS = 4


def count_pieces(length: int, sequences: int) -> int:
    """Into how many pieces to cut each sequence."""
    pieces = min(LANES // sequences, length // SHORTEST_PIECE)
    return pieces if pieces >= 8 else 1


class _Steps(NamedTuple):
    """Arrays with steps first and lanes last; a lane is one piece of one sequence."""

    values: Any
    mask: Any  # false where the state is drawn afresh, whatever it was
    live: Any  # false in the padding after the end


def _probabilities(logs: Any, axis: int) -> tuple[Any, Any]:
    top = jnp.expand_dims(fold(jnp.maximum, logs, axis), axis)
    return jnp.where(logs < POSSIBLE, 0.0, jnp.maximum(jnp.exp(logs - top), TINY)), top


def _product(matrix: Any, vectors: Any) -> Any:
    """``matrix @ vectors``. Written out for few states, so that it fuses with the rest of a step."""
    if len(matrix) > 6:
        return matrix @ vectors
    return sum(matrix[:, k, None] * vectors[k] for k in range(len(matrix)))


def _cut(array: Any, pieces: int) -> Any:
    """From (..., steps, sequences) to (steps of a piece, ..., lanes)."""
    *lead, length, sequences = array.shape
    padded = jnp.pad(array, [(0, 0)] * len(lead) + [(0, -length % pieces), (0, 0)])
    return jnp.moveaxis(padded.reshape(*lead, pieces, -1, sequences), -2, 0).reshape(-1, *lead, pieces * sequences)


def _uncut(array: Any, pieces: int, length: int) -> Any:
    steps, size, lanes = array.shape
    return jnp.moveaxis(array.reshape(steps, size, pieces, -1), 0, 2).reshape(size, -1, lanes // pieces)[:, :length]


def _sweep(step: Callable[..., Any], given: Any, guess: Any, steps: _Steps, floor: Any, *, reverse: bool) -> Any:
    """Scan all lanes, where the first piece (the last, in reverse) starts from `given` and the others where their
    neighbours end. Returns the end of each sequence and the scan's outputs."""
    sequences, scan = given.shape[-1], partial(jax.lax.scan, step, reverse=reverse)
    if guess.shape == given.shape:
        return scan(given, steps)

    def handed_on(ends: Any) -> Any:
        return jnp.concatenate([ends[:, sequences:], given] if reverse else [given, ends[:, :-sequences]], axis=1)

    def differs(starts: Any, ends: Any) -> Any:
        return (jnp.abs(handed_on(ends) - starts) > 1e-13 * (starts + floor)).any()

    def again(carry: Any) -> Any:
        starts = handed_on(carry[2])
        return carry[0] + 1, starts, *scan(starts, steps)

    warm, _ = scan(guess, jax.tree.map(lambda array: array[:WARM_UP] if reverse else array[-WARM_UP:], steps))
    blank = jax.tree.map(lambda kind: jnp.zeros(kind.shape), jax.eval_shape(scan, guess, steps)[1])
    _, starts, ends, outputs = jax.lax.while_loop(
        lambda carry: (carry[0] == 0) | ((carry[0] < MOST_SWEEPS) & differs(*carry[1:3])), again, (0, warm, warm, blank)
    )
    return jnp.where(differs(starts, ends), jnp.nan, ends[:, :sequences] if reverse else ends[:, -sequences:]), outputs


def _predict(transition: Any, filtered: Any, mask: Any) -> Any:
    predicted = _product(transition.T, filtered)
    return predicted if mask is None else jnp.where(mask, predicted, 1.0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def forward_backward(cut: bool, first: Any, transition: Any, emission: Any, mask: Any) -> Any:
    """The log joint of each last state (states, sequences).

    From logs: `first` (states, sequences), `transition` (from, to) and `emission` (states, steps, sequences).
    Where `mask` (steps, sequences) is false, the transition counts as 0.
    """
    return _forward(cut, first, transition, emission, mask)[0]


def _forward(cut: bool, first: Any, logs: Any, emission: Any, mask: Any) -> tuple[Any, Any]:
    size, length, sequences = emission.shape
    pieces = count_pieces(length, sequences) if cut else 1
    # A rarer move could underflow unseen.
    transition = jnp.where((logs > POSSIBLE) & (jnp.abs(logs) > 200), jnp.nan, jnp.exp(logs))
    live = _cut(jnp.ones((length, sequences), bool), pieces) if length % pieces else None
    likelihood, tops = _probabilities(_cut(emission, pieces), 1)
    steps = _Steps(likelihood, None if mask is None else _cut(mask, pieces), live)

    def step(filtered: Any, now: _Steps) -> tuple[Any, Any]:
        predicted = _predict(transition, filtered, now.mask)
        joint = jnp.where((predicted > 0) & (now.values > 0), jnp.maximum(predicted * now.values, TINY), 0.0)
        total = fold(jnp.add, joint, 0)
        following = joint * (1 / total)
        return following if now.live is None else jnp.where(now.live, following, filtered), (filtered, total)

    start, top = _probabilities(first, 0)
    norm = start.sum(0)
    guess = jnp.full((size, pieces * sequences), 1 / size)
    last, (before, totals) = _sweep(step, start / norm, guess, steps, 0.0, reverse=False)
    gains = log_of_positive(totals) + tops[:, 0]
    gained = (gains if live is None else jnp.where(live, gains, 0.0)).sum(0).reshape(pieces, sequences).sum(0)
    result = jnp.where(last == 0, IMPOSSIBLE, jnp.log(last)) + gained + jnp.log(norm) + top
    return result, (transition, steps._replace(values=(before, totals)), last, start, jnp.zeros((0, length)))


def _backward(cut: bool, saved: Any, posterior: Any) -> tuple[Any, ...]:
    """Smooth from the filtered probabilities alone: that recursion keeps its scale."""
    transition, steps, last, start, sized = saved
    (before, totals), sequences = steps.values, last.shape[1]
    pieces = before.shape[2] // sequences
    mass = jnp.tile(posterior.sum(0), pieces)

    def step(smoothed: Any, now: _Steps) -> tuple[Any, Any]:
        predicted = _predict(transition, now.values, now.mask)
        ratio = smoothed / jnp.where(predicted > 0, predicted, 1.0)
        back = _product(transition, ratio)
        earlier = now.values * (back if now.mask is None else jnp.where(now.mask, back, ratio.sum(0)))
        return earlier if now.live is None else jnp.where(now.live, earlier, smoothed), (smoothed, ratio)

    after = jnp.concatenate([before[0][:, sequences:], last], axis=1)
    first, (smoothed, ratios) = _sweep(step, posterior, after * mass, steps._replace(values=before), mass, reverse=True)
    for flags in (steps.mask, steps.live):
        ratios = ratios if flags is None else jnp.where(flags[:, None], ratios, 0.0)
    counts = transition * jnp.einsum("tiw,tjw->tij", before, ratios).sum(0)
    held = jnp.concatenate([before[1:], after[None]]) * totals[:, None] < 2 * TINY
    doubt = jnp.where(held, smoothed, 0.0).sum() + jnp.where(start < 2 * TINY, first, 0.0).sum()
    poison = jnp.where(doubt <= 1e-14 * posterior.sum(), 0.0, jnp.nan)
    return first + poison, counts + poison, _uncut(smoothed, pieces, sized.shape[1]), None


forward_backward.defvjp(_forward, _backward)
