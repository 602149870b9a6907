"""The step method that `pm.sample` assigns to BART terms."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence

from bayestrees.errors import InputError
from bayestrees.pymc.chain import TermChain
from bayestrees.pymc.density import Density, Values, infer_priors, validate_separability
from bayestrees.pymc.ridges import Ridge, find_ridges
from bayestrees.pymc.term import TreesRV, find_sites

DEFAULT_SWEEPS = 32
_APPROACH_FRACTION = 0.2  # of tuning
_FIRST_RIDGE_SEARCH = 8  # a step before the parameters on ridges have drifted far


class BARTStep(BlockedStep):
    """Updates all of a model's BART terms, then shifts their intercepts against other parameters.

    `pm.sample` assigns it automatically.

    Parameters
    ----------
    sweeps : updates of each tree for one draw; set it with `pm.sample(bayestrees={"sweeps": 100})`.
    vars, model, compile_kwargs, rng, initial_point, blocked : as for any PyMC step method.
    """

    name = "bayestrees"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "bart_acceptance": (float, []),
        "bart_sweeps": (float, []),
    }

    def __init__(
        self,
        vars: Any = None,
        *,
        sweeps: int = DEFAULT_SWEEPS,
        model: pm.Model | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        rng: Any = None,
        initial_point: Any = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        self.sites = find_sites(model)
        if not self.sites:
            raise InputError("Expected a bayestrees.pymc.BART term in `model`; got none.")
        if not (isinstance(sweeps, int | np.integer) and sweeps >= 1):
            raise InputError(f"Expected `sweeps` to be an integer >= 1; got {sweeps!r}.")
        self.vars, self.sweeps = [model.rvs_to_values[site.trees] for site in self.sites], sweeps
        self.encoded = {site.name: site.read_encoded_rows() for site in self.sites}
        self.density = Density(model, self.sites, compile_kwargs or {})
        self.priors, start = infer_priors(model, self.density, self.sites)
        for site in self.sites:
            site.function.table.validate_coverage(self.encoded[site.name])
            validate_separability(self.density, start, site, self.priors[site.name].scale)
        self.setup_chain(rng, 0, 0)
        # Compiled once here, and not in every worker.
        self.density.compute_logp(start)
        for chain in self._create_chains(np.random.default_rng(0)).values():
            chain.compile_kernels()

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        is_trees = isinstance(var.owner and var.owner.op, TreesRV)
        return Competence.IDEAL if is_trees else Competence.INCOMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.tune, self.n_steps, self.n_approach_steps = tune > 0, 0, int(_APPROACH_FRACTION * tune)
        self.chains: dict[str, TermChain] = {}
        self.ridges: list[Ridge] = []

    def step(self, point: Values) -> tuple[Values, list[dict[str, Any]]]:
        self.chains = self.chains or self._create_chains(self.rng)
        values = point | {name: chain.values for name, chain in self.chains.items()}
        # The adaptation rate decays more slowly than a running mean's, to forget the start.
        rate = 3 / (max(self.n_steps - self.n_approach_steps, 0) + 10) if self.tune else 0.0
        with np.errstate(all="ignore"):
            acceptance = min([self._update_term(name, values, rate) for name in self.chains])
            search_steps = min(_FIRST_RIDGE_SEARCH, self.n_approach_steps), self.n_approach_steps
            if self.n_steps in search_steps:
                scales = {name: self.priors[name].scale for name in self.chains}
                self.ridges = find_ridges(self.density, values, scales)
            for ridge in self.ridges:
                values, shifts = ridge.sample_shift(
                    self.rng, self.density, values, self._compute_shift_ratio, rate
                )
                for name, shift in shifts.items():
                    self.chains[name].shift_values(shift)
        self.n_steps += 1
        values |= {name: chain.pack_draw() for name, chain in self.chains.items()}
        n_sweeps = min(chain.n_tree_updates / chain.n_trees for chain in self.chains.values())
        return values, [{"bart_acceptance": acceptance, "bart_sweeps": n_sweeps}]

    def _create_chains(self, rng: np.random.Generator) -> dict[str, TermChain]:
        return {
            site.name: TermChain(
                site.function, self.encoded[site.name], self.priors[site.name], rng
            )
            for site in self.sites
        }

    def _update_term(self, name: str, values: Values, adaptation_rate: float) -> float:
        """Updates `values` in place, and returns the acceptance rate."""
        chain, density = self.chains[name], self.density

        def compute_logp(fit: np.ndarray) -> float:
            return density.compute_logp(values | {name: chain.to_model_units(fit)})

        def compute_gradient(fit: np.ndarray) -> np.ndarray:
            gradient = density.compute_gradient(values, name, chain.to_model_units(fit))
            return chain.prior.scale * gradient

        arguments = compute_logp, compute_gradient, self.sweeps
        if self.n_steps < self.n_approach_steps:
            progress = min(self.n_steps / (0.75 * self.n_approach_steps), 1)
            acceptance = chain.approach_posterior(*arguments, progress)
        else:
            acceptance = chain.update_state(*arguments, adaptation_rate)
        chain.record_draw()
        values[name] = chain.values
        return acceptance

    def _compute_shift_ratio(self, shifts: dict[str, float]) -> float:
        return sum(self.chains[name].compute_shift_ratio(shift) for name, shift in shifts.items())


STEP_METHODS.append(BARTStep)
