"""Tabular data: file readers, schema inference and encoding, validation, and atomic output."""
