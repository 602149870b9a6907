"""Our sampler as a step inside any PyMC model."""

from bayestrees.pymc.fitted import fitted_outcome, fitted_term
from bayestrees.pymc.step import BARTStep
from bayestrees.pymc.variable import BART, set_data

__all__ = ["BART", "BARTStep", "fitted_outcome", "fitted_term", "set_data"]
