"""NumPyro's NUTS on a `Target`, in coordinates in which its Laplace approximation is a standard normal."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from threading import Event
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo
from tqdm import tqdm

from emppl.algorithms.problem import Matrix
from emppl.arguments import check_count
from emppl.graph.tracing import HANDLER_LOCK
from emppl.protocol import Vector
from emppl.results.target import Target
from emppl.search.sampling import search_views
from emppl.search.starts import Starts
from emppl.surrogate.compiling import call, compiled, to_host
from emppl.surrogate.density import traced_density
from emppl.surrogate.passes import CORES

# Iterations between returns to Python, for the progress bar and for Ctrl-C.
STRETCH = 50
# Chains start this many times wider than the approximation, so that R-hat can notice poor mixing.
DISPERSION = 2.0
# A point this far below the least log-density drawn has no bearing on the draws.
NEGLIGIBLE = 30.0


@dataclass(frozen=True)
class Sampling:
    """The arguments of `Fit.compare_mcmc` that steer NUTS."""

    num_samples: int
    num_warmup: int
    num_chains: int
    init: str
    target_accept_prob: float

    def __post_init__(self) -> None:
        for name, least in (("num_samples", 4), ("num_warmup", 0), ("num_chains", 1)):
            check_count(name, getattr(self, name), least)
        if self.init not in ("fit", "independent"):
            raise ValueError(f"init must be 'fit' or 'independent', not {self.init!r}.")
        if not (isinstance(self.target_accept_prob, Real) and 0 < self.target_accept_prob < 1):
            raise ValueError(f"target_accept_prob must lie between 0 and 1, not {self.target_accept_prob!r}.")


class _Start(NamedTuple):
    """A chain's point ``u`` stands for ``centre + u @ root``."""

    centre: Vector
    root: Matrix
    state: Any
    seed: Any


def sample(target: Target, settings: Sampling, rng: np.random.Generator) -> tuple[Any, dict[str, Any]]:
    """Draws of shape (chains, draws, P), and the sampler's statistics of shape (chains, draws)."""
    count, runners = settings.num_chains, target.surrogate.runners
    if settings.init == "fit":
        geometries = [target.laplace(target.information.interior)] * count
    else:
        search = Starts(search_views(target.surrogate, rng), rng)
        geometries = [target.laplace(search.draw(number)) for number in range(1, count + 1)]
    starts = [_dispersed(target, centre, root, rng) for centre, root in geometries]
    # The least care is fastest. It answers NaN where it would not be exact, which NUTS takes for a wall.
    care, most = (max((getattr(runner, own) for runner in runners), default=0) for own in ("care", "most_care"))
    while True:
        sampler = _Sampler(target, settings, care, watch=care < most)
        points, statistics = sampler.run(starts)
        floor = statistics["lp"].min() - NEGLIGIBLE
        if not any(-target.potential(x)[0] > floor for x in sampler.walls):
            return points, statistics
        care += 1


def _dispersed(target: Target, centre: Vector, root: Matrix, rng: np.random.Generator) -> _Start:
    """A start about the centre, drawn in until its density is no lower than the approximation expects, by far."""
    u, least = DISPERSION * rng.standard_normal(len(root)), target.potential(centre)[0]
    allowed = least + u @ u + 1
    while (found := target.potential(centre + u @ root))[0] > allowed:
        u = u / 2
    return _Start(
        centre, root, ParamInfo(u, np.float64(found[0]), root @ found[1]), rng.integers(2**32, size=2, dtype=np.uint32)
    )


class _Sampler:
    """Compiles NUTS once, and runs the chains in threads.

    Attributes:
        walls: If they are watched for, the points at which the density was NaN.
    """

    def __init__(self, target: Target, settings: Sampling, care: int, watch: bool) -> None:
        self.target, self.settings, self.watch = target, settings, watch
        self.density, self.data = traced_density(target.surrogate, care)
        self.walls: list[Vector] = []
        self._init, self._step = hmc(potential_fn_gen=self._potential, algo="NUTS")

    def run(self, starts: list[_Start]) -> tuple[Any, dict[str, Any]]:
        settings, stopped, first = self.settings, Event(), starts[0]
        total = settings.num_warmup + settings.num_samples
        with HANDLER_LOCK, numpyro.validation_enabled(False), jax.enable_x64(True):
            begin = compiled(self._begin, optimize=False)
            states = [begin(start, self.data) for start in starts]
            advance = compiled(self._advance).lower(states[0], first.centre, first.root, self.data).compile()  # type: ignore[attr-defined]

        def chain(start: _Start, state: Any) -> Any:
            stretches: list[Any] = []
            while len(stretches) * STRETCH < total and not stopped.is_set():
                state, record = call(advance, state, start.centre, start.root, self.data)
                stretches.append(to_host(record))
                bar.update(STRETCH)
            return jax.tree.map(lambda *each: np.concatenate(each)[settings.num_warmup : total], *stretches)

        length = len(starts) * STRETCH * -(-total // STRETCH)
        with (
            tqdm(total=length, desc="NUTS", delay=2, leave=False, disable=None) as bar,
            ThreadPoolExecutor(CORES) as threads,
        ):
            try:
                chains = list(threads.map(chain, starts, states))
            finally:
                stopped.set()
        jax.effects_barrier()
        return jax.tree.map(lambda *each: np.stack(each), *chains)  # type: ignore[no-any-return]

    def _begin(self, start: _Start, data: Any) -> Any:
        return self._init(
            start.state,
            self.settings.num_warmup,
            step_size=len(start.root) ** -0.25,
            target_accept_prob=self.settings.target_accept_prob,
            trajectory_length=None,
            model_args=(start.centre, start.root, data),
            rng_key=jax.random.wrap_key_data(start.seed, impl="threefry2x32"),
        )

    def _advance(self, state: Any, centre: Any, root: Any, data: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            state = self._step(state, model_args=(centre, root, data))
            statistics = {
                "lp": -state.potential_energy,
                "energy": state.energy,
                "diverging": state.diverging,
                "n_steps": state.num_steps,
                "acceptance_rate": state.accept_prob,
            }
            return state, (centre + state.z @ root, statistics)

        return jax.lax.scan(step, state, length=STRETCH)

    def _potential(self, centre: Any, root: Any, data: Any) -> Callable[[Any], Any]:
        def both(u: Any) -> tuple[Any, Any]:
            x = centre + u @ root
            value, gradient = jax.tree.map(jnp.add, self.density(x, data), self.target.extra(x))
            if self.watch:
                jax.lax.cond(jnp.isnan(value), lambda: jax.debug.callback(self._note, x), lambda: None)
            return -value, -(root @ gradient)

        potential = jax.custom_vjp(lambda u: both(u)[0])
        potential.defvjp(both, lambda gradient, cotangent: (cotangent * gradient,))
        return potential

    def _note(self, x: Any) -> None:
        self.walls.append(np.array(x, float))
