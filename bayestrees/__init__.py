"""Bayesian additive regression trees that know which predictions need a person."""

import lazy_loader

__version__ = "0.1.0"
# The names in __init__.pyi load on first use, so `bayestrees --help` imports no numeric library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
