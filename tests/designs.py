"""Seeded random models: each has a NumPyro function in several spellings, simulated data, and a SciPy likelihood."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from oracle import forward
from scipy import stats
from scipy.special import expit, logit, logsumexp


@dataclass(frozen=True)
class Family:
    """A distribution by its centre, which is real, positive or in the unit interval, and perhaps a spread."""

    domain: str
    numpyro: Callable
    scipy: Callable
    spread: float | None = None
    discrete: bool = False
    from_logits: Callable | None = None


FAMILIES = {
    "normal": Family("real", dist.Normal, stats.norm, 1.0),
    "student": Family("real", lambda c, s: dist.StudentT(5.0, c, s), lambda c, s: stats.t(5, c, s), 1.0),
    "gumbel": Family("real", dist.Gumbel, stats.gumbel_r, 0.8),
    "lognormal": Family(
        "positive", lambda c, s: dist.LogNormal(jnp.log(c), s), lambda c, s: stats.lognorm(s, 0, c), 0.3
    ),
    "gamma": Family("positive", lambda c, s: dist.Gamma(s, s / c), lambda c, s: stats.gamma(s, 0, c / s), 9.0),
    "weibull": Family("positive", dist.Weibull, lambda c, s: stats.weibull_min(s, 0, c), 4.0),
    "beta": Family("unit", dist.BetaProportion, lambda c, s: stats.beta(c * s, s - c * s), 25.0),
    "poisson": Family("positive", lambda c, s: dist.Poisson(c), lambda c, s: stats.poisson(c), discrete=True),
    "binomial": Family(
        "unit",
        lambda c, s: dist.Binomial(20, c),
        lambda c, s: stats.binom(20, c),
        discrete=True,
        from_logits=lambda logits: dist.Binomial(20, logits=logits),
    ),
    # The rest tell components apart poorly, and so never stand alone.
    "exponential": Family("positive", lambda c, s: dist.Exponential(1 / c), lambda c, s: stats.expon(0, c)),
    "overdispersed": Family("positive", dist.NegativeBinomial2, lambda c, s: stats.nbinom(s, s / (s + c)), 1.0, True),
    "bernoulli": Family(
        "unit",
        lambda c, s: dist.Bernoulli(c),
        lambda c, s: stats.bernoulli(c),
        discrete=True,
        from_logits=lambda logits: dist.Bernoulli(logits=logits),
    ),
    "geometric": Family(
        "unit",
        lambda c, s: dist.Geometric(c),
        lambda c, s: stats.geom(c, -1),
        discrete=True,
        from_logits=lambda logits: dist.Geometric(logits=logits),
    ),
}
N_LEADING = 9
CONSTRAINTS = {"real": constraints.real, "positive": constraints.positive, "unit": constraints.unit_interval}
SPELLINGS = ("logits", "item plate", "flat priors", "mixture distribution", "mask", "one-hot")


@dataclass(frozen=True)
class Channel:
    """An observed site of `width` columns."""

    name: str
    kind: str
    width: int
    regression: bool
    tied: bool

    @property
    def family(self):
        return FAMILIES[self.kind]

    def arguments(self, params, pick, x, xp, special):
        """The centre and spread, given `pick`, which takes the component from an array of parameters."""
        centre, spread = pick(params[f"{self.name}_centre"]), params.get(f"{self.name}_spread")
        if self.regression:
            shift = pick(params[f"{self.name}_slope"]) * x
            if self.family.domain == "unit":
                centre = special[0](special[1](centre) + shift)
            else:
                centre = centre + shift if self.family.domain == "real" else centre * xp.exp(shift)
        return centre, spread if spread is None or self.tied else pick(spread)

    def frozen(self, params, z, x):
        return self.family.scipy(*self.arguments(params, lambda array: array[z], x, np, (expit, logit)))


@dataclass(frozen=True)
class Design:
    """A latent with `k` states in each row ("rows"), each group of rows ("long") or each step of a sequence ("chain").

    Data is a dict. Its arrays have rows first, or steps and then sequences; "weight" has one entry for each unit.
    """

    seed: int
    layout: str
    k: int
    channels: tuple[Channel, ...]
    missing: float
    spelling: frozenset = frozenset()

    @classmethod
    def random(cls, seed):
        rng, kinds = np.random.default_rng([seed, 0]), list(FAMILIES)
        chosen = [kinds[rng.integers(N_LEADING)], *rng.choice(kinds, rng.integers(3))]
        channels = tuple(
            Channel(f"y{i}", str(kind), int(rng.integers(1, 3)), rng.random() < 0.4, rng.random() < 0.3)
            for i, kind in enumerate(chosen)
        )
        design = cls(
            seed, ("rows", "chain", "long")[seed % 3], int(rng.integers(2, 4)), channels, rng.choice([0, 0.15])
        )
        return replace(design, spelling=frozenset(word for word in SPELLINGS if rng.random() < 0.3))

    def respelled(self):
        """The same model, with every choice of spelling reversed."""
        return replace(self, spelling=frozenset(SPELLINGS) - self.spelling)

    def declarations(self):
        """Each parameter's true value and constraint."""
        rng, k = np.random.default_rng([self.seed, 1]), self.k
        found = {"w": (rng.dirichlet(np.full(k, 20)), constraints.simplex)}
        if self.layout == "chain":
            found["transition"] = (0.4 * np.eye(k) + 0.6 * rng.dirichlet(np.full(k, 20), k), constraints.simplex)
        for channel in self.channels:
            family, shape = channel.family, (k, channel.width)
            place = rng.permutation(k)[:, None] - (k - 1) / 2 + rng.normal(0, 0.05, shape)
            centre = {"real": 5 * place, "positive": 12 * np.exp(1.5 * place), "unit": expit(1.8 * place)}
            found[f"{channel.name}_centre"] = (centre[family.domain], CONSTRAINTS[family.domain])
            if channel.regression:
                found[f"{channel.name}_slope"] = (rng.normal(0, 0.2, shape), constraints.real)
            if family.spread:
                spread = family.spread * rng.uniform(0.8, 1.2, shape[channel.tied :])
                found[f"{channel.name}_spread"] = (spread, constraints.positive)
        return found

    @property
    def truth(self):
        return {name: value for name, (value, _) in self.declarations().items()}

    def simulate(self, units, length=3):
        """Data on `units` units. Sequences have `length` steps, and groups that many rows on average."""
        rng, truth = np.random.default_rng([self.seed, 2]), self.truth
        z, data = rng.choice(self.k, units, p=truth["w"]), {}
        if self.layout == "long":
            data["group"] = rng.permutation(np.r_[np.arange(units), rng.integers(units, size=units * (length - 1))])
            z = z[data["group"]]
        elif self.layout == "chain":
            steps = [z]
            for _ in range(length - 1):
                steps.append((rng.random((units, 1)) > truth["transition"][steps[-1]].cumsum(1)).sum(1))
            z = np.array(steps)
        data["x"] = rng.normal(size=(*z.shape, 1))
        for channel in self.channels:
            shape = (*z.shape, channel.width)
            values = channel.frozen(truth, z, data["x"]).rvs(shape, random_state=rng)
            data[channel.name] = np.where(rng.random(shape) < self.missing, np.nan, values)
        return data

    def scores(self, params, data):
        """The log-likelihood of each unit, by SciPy."""
        terms = np.zeros((*data["x"].shape[:-1], self.k))
        for channel in self.channels:
            y = data[channel.name]
            for z in range(self.k):
                frozen = channel.frozen(params, z, data["x"])
                cells = frozen.logpmf(y) if channel.family.discrete else frozen.logpdf(y)
                terms[..., z] += np.where(np.isnan(y), 0, cells).sum(-1)
        if self.layout == "chain":
            return np.array([forward(params["w"], params["transition"], own) for own in terms.swapaxes(0, 1)])
        if self.layout == "long":
            terms = np.eye(data["group"].max() + 1)[data["group"]].T @ terms
        return logsumexp(terms, b=params["w"], axis=1)

    def units(self, data, chosen):
        """The data of the chosen units, in that order and as often as they are named."""
        if self.layout != "long":
            return {name: values.take(chosen, int(self.layout == "chain")) for name, values in data.items()}
        rows, group = np.nonzero(data["group"][::-1, None] == chosen)
        return {name: values[::-1][rows] for name, values in data.items()} | {"group": group}

    @property
    def has_explicit_latent(self):
        (first, *others), wanted = self.channels, "mixture distribution" in self.spelling
        # NumPyro has no MixtureSameFamily of binomials.
        return not (wanted and self.layout == "rows" and not others and first.width == 1 and first.kind != "binomial")

    def model(self, data):
        params = {name: self._declare(name, *declared) for name, declared in self.declarations().items()}
        data = dict(data)
        weight, group = data.pop("weight", None), data.pop("group", None)
        if "mask" in self.spelling:
            for name in (channel.name for channel in self.channels):
                data |= {f"{name}_seen": ~np.isnan(data[name]), name: np.nan_to_num(data[name], nan=1e6)}
        # With a plate of items, the units' plate is the last axis but one.
        dim = -2 if "item plate" in self.spelling and self.has_explicit_latent else -1

        def weighted(rows=slice(None)):
            if weight is None:
                return nullcontext()
            return numpyro.handlers.scale(scale=weight[rows].reshape(-1, *[1] * (-1 - dim)))

        def latent(probs):
            z = numpyro.sample("z", self._categorical(probs if dim == -1 or probs.ndim == 1 else probs[:, None]))
            return z.reshape(-1)

        def step(probs, row):
            with weighted(), numpyro.plate("units", len(probs), dim=dim):
                z = latent(probs)
                self._observe(params, z, row)
            return params["transition"][z], None

        if self.layout == "chain":
            scan(step, jnp.tile(params["w"], (data["x"].shape[1], 1)), data)
        elif self.layout == "long":
            with weighted(), numpyro.plate("units", group.max() + 1, dim=dim):
                z = latent(params["w"])
            with weighted(group), numpyro.plate("rows", len(group), dim=dim):
                self._observe(params, z[group], data)
        else:
            with weighted(), numpyro.plate("units", len(data["x"]), dim=dim):
                if self.has_explicit_latent:
                    self._observe(params, latent(params["w"]), data)
                else:
                    self._observe_mixture(params, data)

    def _declare(self, name, value, constraint):
        if "flat priors" in self.spelling:
            return numpyro.sample(name, dist.ImproperUniform(constraint, (), value.shape))
        return numpyro.param(name, jnp.asarray(value), constraint=constraint)

    def _categorical(self, probs):
        return dist.Categorical(logits=jnp.log(probs)) if "logits" in self.spelling else dist.Categorical(probs)

    def _distribution(self, channel, params, pick, x):
        special = jax.scipy.special.expit, jax.scipy.special.logit
        centre, spread = channel.arguments(params, pick, x, jnp, special)
        if "logits" in self.spelling and channel.family.from_logits:
            return channel.family.from_logits(special[1](centre))
        return channel.family.numpyro(centre, spread)

    def _observe(self, params, z, row):
        def pick(array):
            return jax.nn.one_hot(z, self.k) @ array if "one-hot" in self.spelling else array[z]

        for channel in self.channels:
            name, fn = channel.name, self._distribution(channel, params, pick, row["x"])
            fn = fn.mask(row[f"{name}_seen"]) if "mask" in self.spelling else fn
            if "item plate" in self.spelling:
                with numpyro.plate(f"{name}_items", channel.width, dim=-1):
                    numpyro.sample(name, fn, obs=row[name])
            else:
                numpyro.sample(name, fn.to_event(1), obs=row[name])

    def _observe_mixture(self, params, data):
        (channel,) = self.channels
        components = self._distribution(channel, params, lambda array: array[:, 0], data["x"])
        fn = dist.MixtureSameFamily(self._categorical(params["w"]), components)
        fn = fn.mask(data["y0_seen"][:, 0]) if "mask" in self.spelling else fn
        numpyro.sample("y0", fn, obs=data["y0"][:, 0])
