"""Expectation-maximization, derived automatically from NumPyro models."""

from importlib.metadata import version

from emppl import families, study, theory
from emppl.algorithms import (
    EM,
    GD,
    GEM,
    L1,
    SPESO,
    Accelerated,
    Certificate,
    Coordinate,
    Mirror,
    Proximal,
    Stochastic,
    VarianceReduced,
    minimize,
)
from emppl.errors import ConvergenceWarning, DataError, FitError, ModelError
from emppl.estimator import Estimator, Options, em
from emppl.protocol import Bound, Surrogate
from emppl.results import Comparison, Fit, load
from emppl.selection import Selection, select

__version__ = version("emppl")

__all__ = [
    "EM",
    "GD",
    "GEM",
    "L1",
    "SPESO",
    "Accelerated",
    "Bound",
    "Certificate",
    "Comparison",
    "ConvergenceWarning",
    "Coordinate",
    "DataError",
    "Estimator",
    "Fit",
    "FitError",
    "Mirror",
    "ModelError",
    "Options",
    "Proximal",
    "Selection",
    "Stochastic",
    "Surrogate",
    "VarianceReduced",
    "em",
    "families",
    "load",
    "minimize",
    "select",
    "study",
    "theory",
]
