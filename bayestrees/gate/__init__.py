"""Selective prediction: which predictions are automated, and which go to review."""
