"""The BART estimators: a fit, its posterior, and what is reported about it."""
