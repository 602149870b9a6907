"""The pymc-bart engine: particle Gibbs, through PyMC, which loads only when it samples."""
