"""A model's log density as a function of its terms' values, and the default priors read from it.

Each row has a maximum-likelihood value of a term: y itself under normal errors, log(y / exposure)
for a count. Their mean and spread set the prior, as y's do in a regression. A row with no finite
maximum (a binary outcome, a count of 0, a censored time) suggests a link scale, where the spread
is at least 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from bayestrees.errors import InputError
from bayestrees.mcmc.settings import PRIOR_SD
from bayestrees.pymc.packing import LocationScale
from bayestrees.pymc.term import TermSite, find_sites, is_term

# Like a PyMC point, but the name of a term's trees maps to the term's values at its rows.
type Values = dict[str, np.ndarray]
type Gradient = Callable[[np.ndarray], np.ndarray]  # by row

PROBE = 0.05  # the size of a perturbation, relative to a variable's scale
_START = 0.0123  # not round, so that it is no row's maximum
_MAX_DOUBLINGS, _N_BISECTIONS = 50, 55


class Density:
    """It omits the trees' prior, which PyMC never sees."""

    def __init__(self, model: pm.Model, sites: list[TermSite], options: dict[str, Any]) -> None:
        self.term_names = [site.name for site in sites]
        rows = {model.rvs_to_values[site.trees]: pt.dvector(site.name) for site in sites}
        logp = model.logp()
        graph = list(ancestors([logp]))
        if any(isinstance(variable.type, RandomType) for variable in graph):
            raise InputError(
                "BART cannot sample a model whose log density is itself random, as it is with "
                "pm.Minibatch or pm.Simulator."
            )
        uses = (use for use in graph if is_term(use) and use.owner.inputs[0] in rows)
        logp = graph_replace(logp, {use: rows[use.owner.inputs[0]] for use in uses})
        try:
            gradients = pt.grad(logp, list(rows.values()), disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise InputError(
                f"BART needs the likelihood's derivative with respect to {sites[0].label}, and "
                f"PyTensor cannot compute it: {error}"
            ) from error
        inputs = [rows.get(variable, variable) for variable in model.value_vars]
        self.names = [variable.name for variable in inputs]
        self.continuous_names = [v.name for v in inputs if v.dtype.startswith("float")]
        options = {"on_unused_input": "ignore", "trust_input": True} | options
        with model:
            self._logp = pm.compile(inputs, logp, **options)
            self._gradients = pm.compile(inputs, gradients, **options)

    def compute_logp(self, values: Values) -> float:
        return float(self._logp(*[values[name] for name in self.names]))

    def compute_gradients(self, values: Values) -> Values:
        """By term, the derivative at each row; 0 where it is undefined."""
        gradients = self._gradients(*[values[name] for name in self.names])
        return {
            name: np.where(np.isfinite(gradient), gradient, 0.0)
            for name, gradient in zip(self.term_names, gradients, strict=True)
        }

    def compute_gradient(self, values: Values, name: str, term_values: np.ndarray) -> np.ndarray:
        return self.compute_gradients(values | {name: term_values})[name]


def validate_separability(density: Density, values: Values, site: TermSite, scale: float) -> None:
    """Perturbing some rows must leave the other rows' gradients unchanged.

    Proposals assume that, and would otherwise be rejected so often that the chain sticks.
    """
    rng, values = np.random.default_rng(0), dict(values)
    # Away from the initial point, where a coefficient of 0 could hide the dependence.
    for name in density.continuous_names:
        if name not in density.term_names:
            perturbed = values[name] + PROBE * rng.standard_normal(values[name].shape)
            values[name] = np.asarray(perturbed, values[name].dtype)
    rows = np.arange(len(values[site.name]))
    start = values[site.name] + PROBE * scale * rng.standard_normal(len(rows))
    before = density.compute_gradient(values, site.name, start)
    for bit in range(len(rows).bit_length()):  # any two rows differ in one of these bits
        is_perturbed = rows >> bit & 1 == 1
        perturbed = start + PROBE * scale * is_perturbed * rng.random(len(rows))
        after = density.compute_gradient(values, site.name, perturbed)
        if (
            np.abs(after - before)[~is_perturbed].max() > 1e-7 * np.abs(before).max()
            and after.any()
        ):
            raise InputError(
                f"Expected a likelihood in which each row depends on that row's value of "
                f"{site.label} alone; got coupled rows, as in a multivariate normal, or a sum, "
                f"mean or softmax of {site.label} over rows. Correlated noise can be written as a "
                "latent variable that is added to it."
            )


def infer_priors(
    model: pm.Model, density: Density, sites: list[TermSite]
) -> tuple[dict[str, LocationScale], Values]:
    """Also returns the model's initial point, with each term constant at its prior mean."""
    priors, values = _infer_from_likelihood(model, density, sites)
    # A latent variable about a term hides the data from it, unless it is fixed to follow the term.
    if hidden := [site for site in sites if _is_hidden(model, site)]:
        latents = [
            variable
            for variable in model.free_RVs
            if any(site.trees in ancestors(variable.owner.inputs) for site in hidden)
        ]
        direct = pm.do(model, {variable: support_point(variable) for variable in latents})
        direct_sites = find_sites(direct)
        direct_density = Density(direct, direct_sites, {"mode": "FAST_COMPILE"})
        direct_priors, _ = _infer_from_likelihood(direct, direct_density, direct_sites)
        priors |= {site.name: direct_priors[site.name] for site in hidden}
    return priors, values


def _is_hidden(model: pm.Model, site: TermSite) -> bool:
    def is_parent_of(variables: list[Any]) -> bool:
        inputs = [parent for variable in variables for parent in variable.owner.inputs]
        return site.trees in ancestors(inputs, blockers=model.free_RVs)

    has_prior = None not in (site.function.settings.mean, site.function.settings.scale)
    return is_parent_of(model.free_RVs) and not (
        has_prior or is_parent_of(model.observed_RVs + model.potentials)
    )


def _infer_from_likelihood(
    model: pm.Model, density: Density, sites: list[TermSite]
) -> tuple[dict[str, LocationScale], Values]:
    values = model.initial_point(random_seed=0)
    for site in sites:
        start = _START + (site.function.settings.mean or 0)
        values[site.name] = np.full(len(site.read_encoded_rows()), start)
    with np.errstate(all="ignore"):
        gradients, priors = density.compute_gradients(values), {}
        # A baseline precedes an effect on some rows. The second round starts from the first's
        # result, where each term sees the others and no gradient underflows.
        for site in sorted(sites, key=lambda site: -np.count_nonzero(gradients[site.name])) * 2:
            mean, scale = site.function.settings.mean, site.function.settings.scale
            if mean is None or scale is None:
                gradient = partial(density.compute_gradient, values, site.name)
                prior = _estimate_prior(
                    gradient, values[site.name] + _START * (site.name in priors)
                )
                mean, scale = prior.mean if mean is None else mean, scale or prior.scale
            priors[site.name] = LocationScale(mean, scale)
            values[site.name] = np.full(len(values[site.name]), float(mean))
    return priors, values


def _estimate_prior(gradient: Gradient, start: np.ndarray) -> LocationScale:
    def compute_total_gradient(constant: np.ndarray) -> np.ndarray:
        return gradient(np.full(len(start), constant[0])).sum(keepdims=True)

    maxima, has_maximum = _find_maxima(gradient, start)
    mean = sd = 0.0
    if has_maximum.any():
        step = 1e-4 * (np.abs(maxima[has_maximum]).mean() or 1.0)
        curvature = np.maximum(gradient(maxima - step) - gradient(maxima + step), 1e-300)
        mean = np.average(maxima, weights=curvature * has_maximum)
        sd = np.sqrt(np.average((maxima - mean) ** 2, weights=curvature * has_maximum))
    if not has_maximum[gradient(start) != 0].all():
        constant, has_constant = _find_maxima(compute_total_gradient, start[:1])
        mean, sd = constant[0] * has_constant[0], max(sd, 1.0)
    elif sd <= 1e-12 * (1 + abs(mean)):
        sd = 1.0
    # Rounded, so that the last digits of a sum do not change the prior.
    scale = float(f"{PRIOR_SD * sd:.4g}")
    return LocationScale(round(float(mean), 4 - int(np.log10(scale))), scale)


def _find_maxima(gradient: Gradient, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each row's gradient changes sign, and whether it does; if not, `start`."""
    direction = np.sign(gradient(start))
    near, far, is_bracketed = start, start, np.zeros(len(start), bool)
    for power in range(_MAX_DOUBLINGS):
        far = np.where(is_bracketed, far, start + direction * 2.0**power)
        is_bracketed |= gradient(far) * direction < 0
        if is_bracketed.all():
            break
    far = np.where(is_bracketed, far, start)
    for _ in range(_N_BISECTIONS if is_bracketed.any() else 0):
        middle = (near + far) / 2
        is_rising = gradient(middle) * direction > 0
        near, far = np.where(is_rising, middle, near), np.where(is_rising, far, middle)
    return far, is_bracketed
