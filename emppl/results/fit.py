"""The result of fitting a model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from emppl.algorithms import Certificate
from emppl.protocol import Vector
from emppl.results import display, explanation
from emppl.results.specification import Specification, generator
from emppl.surrogate import ModelSurrogate, Posterior, impute


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates, how they were found, and inference at them.

    Methods that take ``*args, **kwargs`` run the model on those arguments, or on the fitted data if there are none.

    Attributes:
        log_likelihood: log p(data | params), with latents summed out and every constant included.
        objective: What was minimized: -(log-likelihood + log prior).
        converged: Whether the winning descent met its stopping rule.
        n_iter: Iterations of the winning descent.
        n_passes: The optimizer's passes over all the data, in every start.
        history: ``objective``, ``grad_norm`` and ``step_norm`` along the winning descent.
        starts: Each start's ``objective``, ``fate``, ``n_iter``, the ``moves`` that improved it, and whether it agrees
            with the ``best``. On large data these are of the subsample on which starts are raced.
    """

    specification: Specification
    surrogate: ModelSurrogate
    # The estimate in the surrogate's coordinates.
    x: Vector
    method: str
    log_likelihood: float
    objective: float
    converged: bool
    n_iter: int
    n_passes: int
    history: dict[str, Vector]
    starts: pd.DataFrame
    _certify: Callable[[], Certificate] = field(kw_only=True)

    @cached_property
    def params(self) -> dict[str, Any]:
        """The estimates, in the model's own shapes and constraints."""
        return self.surrogate.space.params(self.surrogate.snapped(self.x))

    @cached_property
    def certificate(self) -> Certificate:
        """What kind of point the estimate is."""
        return self._certify()

    @property
    def n_parameters(self) -> int:
        """Unconstrained dimensions, less fixed cells and one for each softmax shift."""
        return self.surrogate.n_parameters

    @property
    def n_obs(self) -> float:
        """Independent units with their weights, or observed steps for chains."""
        count = self.surrogate.graph.n_obs
        return int(count) if count.is_integer() else count

    @property
    def aic(self) -> float:
        """Akaike's information criterion; lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's information criterion; lower is better."""
        return float(self.n_parameters * np.log(self.n_obs) - 2 * self.log_likelihood)

    def marginals(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Each discrete latent's posterior probabilities, of shape ``(*site shape, K)``, time first in a scan."""
        return self._posterior(args, kwargs).marginals()

    def decode(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The jointly most probable latents: for a chain, the Viterbi path."""
        return self._posterior(args, kwargs).decode()

    def impute(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Each observed site with its missing cells filled in: the posterior mean, or the mode if it is discrete."""
        return impute(self._posterior(args, kwargs))

    def score_samples(self, /, *args: Any, **kwargs: Any) -> Any:
        """The log-likelihood of each independent unit, without its weight."""
        return self._posterior(args, kwargs).scores()

    def sample_latents(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """100 exact joint draws from the posterior of the latents, on a first axis. `sampler` sets number and seed."""
        return self.sampler()(*args, **kwargs)

    def sampler(self, draws: int = 100, seed: Any = 0) -> Callable[..., dict[str, Any]]:
        """`sample_latents` with another number of draws or seed."""
        if not isinstance(draws, int | np.integer) or draws < 1:
            raise ValueError(f"draws must be a whole number, 1 or more, not {draws!r}.")

        def sample(*args: Any, **kwargs: Any) -> dict[str, Any]:
            return self._posterior(args, kwargs).draws(draws, generator(seed))

        return sample

    def explain(self) -> str:
        """Each site's role, each parameter's update, and the cost of a pass."""
        return display.Text(explanation.explain(self.surrogate))

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _posterior(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Posterior:
        if not args and not kwargs:
            return Posterior(self.surrogate, self.surrogate.snapped(self.x))
        surrogate = replace(self.specification, fixed={}, priors=False).surrogate((args, kwargs))
        return Posterior(surrogate, surrogate.space.exactly(self.params))
