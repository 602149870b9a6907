"""Likelihoods, with their links and transforms."""
