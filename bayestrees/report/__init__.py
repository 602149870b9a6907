"""Figures and the HTML report. This package draws results and never fits a model."""
