"""Numba infrastructure: compilation, SIMD types, random variates and threads."""
