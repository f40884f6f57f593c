"""How emppl read a model, in words."""

from emppl.graph.sites import Site
from emppl.surrogate import ModelSurrogate
from emppl.surrogate.parts import cost_of


def explain(surrogate: ModelSurrogate) -> str:
    """One line for each site and each parameter, and the cost of a pass."""
    model, blocks = surrogate.graph.model, surrogate.space.blocks
    priors = {factor.site for factor in surrogate.factors}
    sites = {site.name: _role(site) for site in model.sites if site.role != "prior"}
    parameters = {}
    for parameter in model.parameters:
        labels = dict.fromkeys(surrogate.updates.labels.get(position, "fixed") for position in parameter.positions)
        shape = blocks[parameter.positions[0]].value.shape if len(parameter.positions) == 1 else "pytree"
        site = next((site for site in model.sites if site.name == parameter.name), None)
        prior = "" if site is None else ", with its prior" if site in priors else ", prior ignored"
        parameters[parameter.name] = f"{'; '.join(labels)}{prior}; shape {shape}"
    width = max(map(len, [*sites, *parameters]))
    lines = []
    for title, entries in (("Sites", sites), ("Parameters", parameters)):
        lines += [title, *(f"  {name:{width}}  {text}" for name, text in entries.items())]
    units, rows = sum(len(part.units) for part in surrogate.parts), sum(part.rows.size for part in surrogate.parts)
    entries_in_all = sum(part.rows.size * cost_of(part.plan).total for part in surrogate.parts)
    merged = f" ({rows:,} distinct)" if rows < units else ""
    lines += [
        "Cost of a pass",
        f"  {units:,} independent unit{'s' * (units != 1)}{merged}, {entries_in_all:,} table entries",
    ]
    return "\n".join(lines)


def _role(site: Site) -> str:
    shape = f"shape {site.record.shape + site.record.event_shape}"
    if site.record.auxiliary:
        return f"factor, counted with the observed sites; {shape}"
    if site.role == "latent":
        assert site.latent is not None
        where = " along a scan" if site.record.scan is not None else ""
        return f"latent with {site.latent.size} states, summed out{where}; {shape}"
    gaps = 0 if site.data is None else int((site.data != site.data).sum())
    fate = "summed out" if site.latent else "marginalized"
    return f"observed{f', with {gaps:,} missing values {fate}' if gaps else ''}; {shape}"
