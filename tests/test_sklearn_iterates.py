"""Plain EM takes the same steps as scikit-learn's hand-written Gaussian mixture."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import em_steps, update_of
from models import N, definite, noise, positive, real, simplex
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture

K, D = 3, 2
X = np.array([[0.0, 0.0], [2.0, 1.0], [-1.0, 3.0]])[np.arange(N) % K] + noise("x", N, D) @ [[1.0, 0.4], [0.0, 0.7]]
UNIT_COVARIANCE = {
    "full": np.tile(np.eye(D), (K, 1, 1)),
    "tied": np.eye(D),
    "diag": np.ones((K, D)),
    "spherical": np.ones(K),
}


def model(x, kind):
    w, mu = simplex("w", K), real("mu", K, D)
    cov = (definite if kind in ("full", "tied") else positive)("cov", *UNIT_COVARIANCE[kind].shape)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        if kind in ("full", "tied"):
            component = dist.MultivariateNormal(mu[z], covariance_matrix=cov[z] if kind == "full" else cov)
        else:
            component = dist.Normal(mu[z], (cov[z] if kind == "diag" else cov[z][:, None]) ** 0.5).to_event(1)
        numpyro.sample("x", component, obs=x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("n", [1, 2, 3, 25])
@pytest.mark.parametrize("kind", UNIT_COVARIANCE)
def test_iterates_equal_scikit_learns(kind, n):
    init = {"w": np.array([0.2, 0.3, 0.5]), "mu": X[:K], "cov": UNIT_COVARIANCE[kind]}
    start = {"weights_init": init["w"], "means_init": init["mu"], "precisions_init": init["cov"]}
    peer = GaussianMixture(K, covariance_type=kind, tol=0, max_iter=n, reg_covar=0, random_state=0, **start).fit(X)
    fit = em_steps(model, X, kind, n=n, init=init)

    for name, expected in {"w": peer.weights_, "mu": peer.means_, "cov": peer.covariances_}.items():
        assert_allclose(fit.params[name], expected, rtol=1e-8, err_msg=name)
        assert update_of(fit, name) == "closed form"
    assert fit.n_iter == n
    assert_allclose(fit.score_samples(), peer.score_samples(X), rtol=1e-8)
    assert_allclose(fit.marginals()["z"], peer.predict_proba(X), atol=1e-8)
    assert_array_equal(fit.decode()["z"], peer.predict(X))
    assert_allclose([fit.aic, fit.bic], [peer.aic(X), peer.bic(X)], rtol=1e-9)
