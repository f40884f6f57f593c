"""A fit's discrete latents, as plots, studies and model selection read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emppl.graph.sites import Site


def require_latent(marginals: Mapping[str, Any], site: str | None, purpose: str) -> None:
    """Refuse a model without discrete latents, or a `site` that is none of them."""
    if not marginals or (site is not None and site not in marginals):
        wanted = "no discrete latent" + (f" {site!r}" if site else "")
        found = ", ".join(marginals) or "none"
        raise ValueError(f"The model has {wanted} to {purpose}. Its discrete latents are: {found}.")


def cell_weights(site: Site) -> Any:
    """How much each cell of a site counts: its weight, or 0 if it is masked."""
    return np.asarray(
        (1.0 if site.weight is None else site.weight) * (True if site.unmasked is None else site.unmasked)
    )
