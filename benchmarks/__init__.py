"""Measurements of speed, mixing and accuracy. `python -m benchmarks` runs them."""
