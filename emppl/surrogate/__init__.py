"""The marginal likelihood, the E-step and the M-step of a factor graph."""

from emppl.surrogate.bound import ModelBound
from emppl.surrogate.derived import ModelSurrogate
from emppl.surrogate.imputation import impute
from emppl.surrogate.posterior import Posterior

__all__ = ["ModelBound", "ModelSurrogate", "Posterior", "impute"]
