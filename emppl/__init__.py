"""Expectation-maximization, derived automatically from NumPyro models."""

from importlib.metadata import version

from emppl import families, theory
from emppl.algorithms import EM, GD, GEM, SPESO, Accelerated, Certificate, minimize
from emppl.errors import ConvergenceWarning, DataError, FitError, ModelError
from emppl.estimator import Estimator, Options, em
from emppl.protocol import Bound, Surrogate
from emppl.results import Fit

__version__ = version("emppl")

__all__ = [
    "EM",
    "GD",
    "GEM",
    "SPESO",
    "Accelerated",
    "Bound",
    "Certificate",
    "ConvergenceWarning",
    "DataError",
    "Estimator",
    "Fit",
    "FitError",
    "ModelError",
    "Options",
    "Surrogate",
    "em",
    "families",
    "minimize",
    "theory",
]
