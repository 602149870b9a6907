"""Markov chains over a list of terms: sweeps, warm-up, stopping and diagnostics."""
