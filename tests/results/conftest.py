"""Fits that several files share, and figures without a display."""

import matplotlib
import pytest
from models import gaussian_mixture, hmm
from results_data import SERIES, X

import emppl

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def mixture():
    return emppl.em(gaussian_mixture, init={"mu": [0.0, 3.0]}).fit(X)


@pytest.fixture(scope="session")
def chain():
    return emppl.em(hmm, init={"mu": [0.0, 3.0]}).fit(SERIES)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
