"""Exponential families. To add one, subclass `Family` and decorate it with `register`."""

from emppl.families import (
    binomial,
    categorical,
    dirichlet,
    gamma,
    multivariate_normal,
    normal,
    poisson,
    von_mises,
    wishart,
)
from emppl.families.base import Family, Form, Statistics, Update, family_of, register

__all__ = [
    "Family",
    "Form",
    "Statistics",
    "Update",
    "binomial",
    "categorical",
    "dirichlet",
    "family_of",
    "gamma",
    "multivariate_normal",
    "normal",
    "poisson",
    "register",
    "von_mises",
    "wishart",
]
