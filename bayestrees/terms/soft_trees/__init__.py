"""Soft trees (Linero and Yang, 2018): a sum of shallow trees with smooth or hard splits."""
