"""The forward-backward recursions in scaled probabilities, which answer NaN where they would not be exact.

Possible states are never let underflow: they are held at `TINY`, and marked by a minus sign. That overstates them, so
the result is right whenever the posterior gives the held states no weight, which the backward pass checks.

A long chain is cut into pieces that run side by side. Each starts from a guess, and the guesses are replaced by the
ends of their neighbours until they agree, which they soon do if the chain forgets its past.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from emppl.families.base import IMPOSSIBLE, POSSIBLE
from emppl.families.elementary import log_of_positive

TINY = 1e-200
# Sequences that should run side by side, and the fewest steps that make a piece worth its warm-up.
LANES, SHORTEST_PIECE, WARM_UP = 128, 512, 96
MOST_SWEEPS = 4
FEW_STATES = 6


def count_pieces(length: int, sequences: int) -> int:
    """Into how many pieces to cut each sequence."""
    pieces = min(LANES // sequences, length // SHORTEST_PIECE)
    return pieces if pieces >= 8 else 1


class _Steps(NamedTuple):
    """Arrays with steps first and lanes last; a lane is one piece of one sequence."""

    values: Any
    mask: Any  # false where the state is drawn afresh, whatever it was
    live: Any  # false in the padding after the end


def _fold(operation: Any, array: Any) -> Any:
    """Reduce the states by `jnp.add` or `jnp.maximum`. A few are written out, to fuse with the rest of a step."""
    return reduce(operation, jnp.unstack(array)) if len(array) <= FEW_STATES else operation.reduce(array, 0)


def _filtered(predicted: Any, logs: Any) -> tuple[Any, Any]:
    """Probabilities given one more observation, negative where they are held, and the log of their normalizer."""
    top = _fold(jnp.maximum, logs)
    joint = predicted * jnp.exp(logs - top)
    joint = jnp.where((joint < TINY) & (predicted > 0) & (logs > POSSIBLE), -TINY, joint)
    total = _fold(jnp.add, jnp.abs(joint))
    return joint / jnp.where(total > 0, total, jnp.nan), log_of_positive(total) + top


def _product(matrix: Any, vectors: Any) -> Any:
    """``matrix @ vectors``. Written out for few states, so that it fuses with the rest of a step."""
    if len(matrix) > FEW_STATES:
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
    """Run all lanes through the steps. The first piece (the last, in reverse) starts from `given`, and the others
    where their neighbours end.

    `step` gives the next state, an array to keep and a pytree to add up. Returns the end of each sequence, the kept
    arrays and the sums.
    """
    sequences, length = given.shape[-1], len(steps.values)
    _, _, added = jax.eval_shape(step, guess, jax.tree.map(lambda array: array[0], steps))

    def run(start: Any, store: Any, first: int = 0) -> Any:
        def advance(count: Any, carry: Any) -> Any:
            time = length - 1 - count if reverse else count
            at = partial(jax.lax.dynamic_index_in_dim, index=time, keepdims=False, allow_negative_indices=False)
            state, keep, add = step(carry[0], jax.tree.map(at, steps))
            if store is None:
                return state, None, None
            # In place: a long chain's arrays cost more to allocate than to fill.
            stored = jax.lax.dynamic_update_index_in_dim(carry[1], keep, time, 0, allow_negative_indices=False)
            return state, stored, jax.tree.map(jnp.add, carry[2], add)

        sums = None if store is None else jax.tree.map(jnp.zeros_like, added)
        return jax.lax.fori_loop(first, length, advance, (start, store, sums))

    if guess.shape == given.shape:
        return run(given, jnp.zeros_like(steps.values))

    def handed_on(ends: Any) -> Any:
        return jnp.concatenate([ends[:, sequences:], given] if reverse else [given, ends[:, :-sequences]], axis=1)

    def differs(starts: Any, ends: Any) -> Any:
        return (jnp.abs(handed_on(ends) - starts) > 1e-13 * (jnp.abs(starts) + floor)).any()

    def again(carry: Any) -> Any:
        return carry[0] + 1, handed_on(carry[2]), *run(handed_on(carry[2]), carry[3])

    warm = run(guess, None, length - WARM_UP)[0]
    _, starts, ends, stored, sums = jax.lax.while_loop(
        lambda carry: (carry[0] == 0) | ((carry[0] < MOST_SWEEPS) & differs(*carry[1:3])),
        again,
        (0, warm, warm, jnp.zeros_like(steps.values), jax.tree.map(jnp.zeros_like, added)),
    )
    own = ends[:, :sequences] if reverse else ends[:, -sequences:]
    return jnp.where(differs(starts, ends), jnp.nan, own), stored, sums


def _predict(into: Any, filtered: Any, mask: Any) -> Any:
    predicted = _product(into, filtered)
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
    # XLA's fast product needs the matrix transposed beforehand.
    into = jax.lax.optimization_barrier(transition.T)
    live = _cut(jnp.ones((length, sequences), bool), pieces) if length % pieces else None
    steps = _Steps(_cut(emission, pieces), None if mask is None else _cut(mask, pieces), live)

    def step(filtered: Any, now: _Steps) -> tuple[Any, Any, Any]:
        following, gain = _filtered(_predict(into, jnp.abs(filtered), now.mask), now.values)
        if now.live is not None:
            following, gain = jnp.where(now.live, following, filtered), jnp.where(now.live, gain, 0.0)
        return following, filtered, gain

    start, offset = _filtered(1.0, first)
    guess = jnp.full((size, pieces * sequences), 1 / size)
    last, before, gains = _sweep(step, start, guess, steps, 0.0, reverse=False)
    result = jnp.where(last == 0, IMPOSSIBLE, jnp.log(jnp.abs(last))) + offset + gains.reshape(pieces, -1).sum(0)
    return result, (transition, into, steps._replace(values=before), last, jnp.zeros((0, length)))


def _backward(cut: bool, saved: Any, posterior: Any) -> tuple[Any, ...]:
    """Smooth from the filtered probabilities alone: that recursion keeps its scale."""
    transition, into, steps, last, sized = saved
    sequences = last.shape[1]
    pieces = steps.values.shape[2] // sequences
    mass = jnp.tile(posterior.sum(0), pieces)

    def step(smoothed: Any, now: _Steps) -> tuple[Any, Any, Any]:
        filtered = jnp.abs(now.values)
        predicted = _predict(into, filtered, now.mask)
        ratio = smoothed / jnp.where(predicted > 0, predicted, 1.0)
        back = _product(transition, ratio)
        earlier = filtered * (back if now.mask is None else jnp.where(now.mask, back, _fold(jnp.add, ratio)))
        for flags in (now.mask, now.live):
            ratio = ratio if flags is None else jnp.where(flags, ratio, 0.0)
        earlier = earlier if now.live is None else jnp.where(now.live, earlier, smoothed)
        moves = filtered @ ratio.T if len(transition) > FEW_STATES else filtered[:, None] * ratio
        return earlier, smoothed, (moves, jnp.where(now.values < 0, earlier, 0.0))

    after = jnp.abs(jnp.concatenate([steps.values[0][:, sequences:], last], axis=1))
    first, smoothed, (moves, held) = _sweep(step, posterior, after * mass, steps, mass, reverse=True)
    doubt = held.sum() + jnp.where(last < 0, posterior, 0.0).sum() + 0 * first.sum()
    poison = jnp.where(doubt <= 1e-14 * posterior.sum(), 0.0, jnp.nan)
    counts = transition * moves.reshape(*transition.shape, -1).sum(-1)
    return first + poison, counts + poison, _uncut(smoothed, pieces, sized.shape[1]), None


forward_backward.defvjp(_forward, _backward)
