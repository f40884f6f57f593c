"""Reference answers that owe nothing to emppl: the model itself, run on every joint assignment of its latents."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import compute_log_probs
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import Messenger
from scipy.special import logsumexp, softmax

MAX_ASSIGNMENTS = 300_000


@dataclass
class Exact:
    """A model's posterior at fixed parameters. Arrays of a site in a scan have time first."""

    log_likelihood: float
    log_prior: float
    log_posterior: np.ndarray  # (assignments,)
    assignments: dict  # site: (assignments, *site shape)
    live: dict  # site: which cells are not masked
    marginals: dict
    imputed: dict
    scores: np.ndarray | None

    @property
    def best(self):
        return {name: values[self.log_posterior.argmax()] for name, values in self.assignments.items()}

    def log_probability(self, assignment):
        """The log posterior of one joint assignment, on the scale of ``log_posterior``; masked cells are ignored."""
        matches = [
            ((values == assignment[name]) | ~self.live[name]).reshape(len(values), -1).all(1)
            for name, values in self.assignments.items()
        ]
        return self.log_posterior[np.all(matches, axis=0)].max(initial=-np.inf)


def _unwrap(fn):
    """Return the distribution of one cell, and the mask of the cells."""
    live = jnp.array(True)
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        if isinstance(fn, dist.MaskedDistribution):
            live = live & fn._mask
        elif isinstance(fn, dist.Independent):
            live = live[(..., *[None] * fn.reinterpreted_batch_ndims)]
        fn = fn.base_dist
    return fn, live


class _Run(Messenger):
    """Runs a model on one assignment, whose cells are the digits of ``index``, and adds up its log density."""

    def __init__(self, params, index, read, unit):
        super().__init__()
        self.params, self.index, self.read, self.unit = params, index, read, unit
        self.n_assignments, self.step, self.sizes = 1, None, {}
        self.totals = defaultdict(float)
        self.records = defaultdict(lambda: defaultdict(dict))

    def process_message(self, msg):
        unset = msg.get("value") is None
        if msg["type"] == "control_flow":
            self._unroll(msg)
        elif msg["type"] == "param" and unset:
            msg["value"] = self.params.get(msg["name"])
        elif msg["type"] == "sample" and unset and not msg["fn"].support.is_discrete:
            msg["value"] = self.params[msg["name"]]
            self.totals["prior"] += msg["fn"].log_prob(msg["value"]).sum()
        elif msg["type"] == "sample":
            self._score(msg)

    def _unroll(self, msg):
        body, carry, xs, length, reverse = msg["args"]
        steps = range(length or len(jax.tree.leaves(xs)[0]))
        outputs = {}
        for self.step in reversed(steps) if reverse else steps:
            carry, outputs[self.step] = body(carry, jax.tree.map(lambda x: x[self.step], xs))
        self.step = None
        stacked = jax.tree.map(lambda *ys: jnp.stack(ys), *(outputs[t] for t in steps))
        msg["value"] = (len(steps), None, carry), (PytreeTrace({}), stacked)

    def _record(self, kind, name, value):
        self.records[kind][name][self.step] = value

    def _digits(self, free, size):
        places = np.ones(free.shape, int)
        places[free] = self.n_assignments * size ** np.arange(free.sum())
        self.n_assignments *= size ** int(free.sum())
        return self.index // places % size

    def _add(self, total, msg, cells, cell_fn):
        self.totals[total] += cells.sum()
        for frame in msg["cond_indep_stack"]:
            if frame.name == self.unit:
                axis = frame.dim - (msg["fn"].event_dim - cell_fn.event_dim)
                self.totals[f"unit {total}"] += jnp.moveaxis(cells, axis, 0).reshape(frame.size, -1).sum(1)

    def _score(self, msg):
        if msg["scale"] is not None:
            raise NotImplementedError("compare weights with repeated rows")
        name, value = msg["name"], msg["value"]
        fn, live = _unwrap(msg["fn"])
        if value is None:
            value = np.full(msg["fn"].shape(), np.nan)
        missing = np.False_ if isinstance(value, jax.core.Tracer) else np.isnan(value)
        if missing.any() and (not msg["is_observed"] or name in self.read):
            size = self.sizes[name] = len(fn.enumerate_support(False))
            value = jnp.where(missing, self._digits(missing, size), np.nan_to_num(value).astype(int))
            log_size = jnp.where(missing, math.log(size), 0.0)
            # A masked cell is given a uniform distribution, which sums to 1.
            cells = jnp.where(live, fn.log_prob(value), -log_size)
            self._add("count", msg, log_size, fn)
            self._record("assignments", name, value)
            self._record("live", name, jnp.broadcast_to(live, value.shape))
        else:
            if not fn.event_shape:
                self._predict(name, fn, value, missing)
                value = jnp.where(missing, 1, value)
                value = value.astype(int) if fn.support.is_discrete else value
                live = live & ~missing
            cells = jnp.where(live, fn.log_prob(value), 0.0)
        self._add("joint", msg, cells, fn)
        msg["value"] = value

    def _predict(self, name, fn, value, missing):
        if fn.has_enumerate_support and missing.any():
            size = len(fn.enumerate_support(False))
            probs = jnp.stack([jnp.exp(fn.log_prob(jnp.array(code))) for code in range(size)], -1)
            self._record("probs", name, jnp.where(missing[..., None], probs, value[..., None] == np.arange(size)))
        elif isinstance(fn, dist.Normal):
            self._record("means", name, jnp.where(missing, fn.mean, value))

    def output(self):
        def stack(steps):
            return steps[None] if None in steps else jnp.stack([steps[t] for t in sorted(steps)])

        kinds = ("assignments", "live", "probs", "means")
        return dict(self.totals), {k: {name: stack(v) for name, v in self.records[k].items()} for k in kinds}


def brute_force(model, params, *args, read=(), unit=None):
    """Enumerate the discrete latents, and the missing cells of the observed sites named in ``read``.

    Other missing cells drop out. ``params`` overrides the declared values. ``unit`` names a plate that holds
    every site, to score its rows.
    """
    # An array that a compiled function has captured is pinned to that function's precision.
    args = copy.deepcopy(args)
    runs = []

    def run(params, index):
        handler = _Run(params, index, read, unit)
        with handler:
            model(*args)
        runs.append(handler)
        return handler.output()

    params = jax.tree.map(lambda value: np.array(value, float), params)
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        jax.eval_shape(run, params, 0)
        n_assignments, sizes = runs[0].n_assignments, runs[0].sizes
        if n_assignments > MAX_ASSIGNMENTS:
            raise ValueError(f"{n_assignments} assignments are too many to enumerate")
        totals, records = jax.device_get(jax.jit(jax.vmap(run, (None, 0)))(params, np.arange(n_assignments)))

    log_likelihood = logsumexp(totals["joint"])
    log_posterior = totals["joint"] - log_likelihood

    def expect(values):
        return np.tensordot(np.exp(log_posterior), values, 1)

    marginals = {name: expect(z[..., None] == np.arange(sizes[name])) for name, z in records["assignments"].items()}
    imputed = {name: expect(mean) for name, mean in records["means"].items()}
    imputed |= {name: expect(probs).argmax(-1) for name, probs in records["probs"].items()}
    imputed |= {name: marginals[name].argmax(-1) for name in read}
    scores = None
    if unit:
        # Each assignment of one row is repeated once for every assignment of the other rows.
        scores = logsumexp(totals["unit joint"] + totals.get("unit count", 0), axis=0) - math.log(n_assignments)
    live = {name: cells[0] for name, cells in records["live"].items()}
    log_prior = totals["prior"][0] if "prior" in totals else 0.0
    return Exact(log_likelihood, log_prior, log_posterior, records["assignments"], live, marginals, imputed, scores)


def mixture_posterior(model, params, *args, n_rows, k):
    """Row scores (N,) and responsibilities (N, K) of a model whose one latent is ``z``, for any number of rows."""
    args = copy.deepcopy(args)

    def row_terms(component):
        values = jax.tree.map(lambda v: jnp.asarray(np.array(v, float)), params) | {"z": jnp.full(n_rows, component)}
        terms, trace = compute_log_probs(model, args, {}, values, sum_log_prob=False)
        return sum(term for name, term in terms.items() if name == "z" or trace[name]["is_observed"])

    with jax.enable_x64(True):
        table = np.asarray(jax.jit(jax.vmap(row_terms, out_axes=1))(np.arange(k)))
    return logsumexp(table, axis=1), softmax(table, axis=1)


def _log_messages(first, transition, log_emission):
    """log p(state t, observations before t), for every t."""
    messages = np.empty_like(log_emission)
    with np.errstate(divide="ignore"):
        message = np.log(first)
        for t, emission in enumerate(log_emission):
            messages[t] = message
            joint = message + emission
            message = np.log(np.exp(joint - joint.max()) @ transition) + joint.max()
    return messages


def forward(initial, transition, log_emission):
    """The log-likelihood of one chain; ``log_emission`` is (T, K)."""
    return logsumexp(_log_messages(initial, transition, log_emission)[-1] + log_emission[-1])


def forward_backward(initial, transition, log_emission):
    """The marginals (T, K) and expected transition counts (K, K) of one chain."""
    alpha = _log_messages(initial, transition, log_emission) + log_emission
    beta = _log_messages(np.ones_like(initial), transition.T, log_emission[::-1])[::-1]
    with np.errstate(divide="ignore"):
        pairs = alpha[:-1, :, None] + np.log(transition) + (beta + log_emission)[1:, None, :]
    return softmax(alpha + beta, axis=1), softmax(pairs, axis=(1, 2)).sum(0)
