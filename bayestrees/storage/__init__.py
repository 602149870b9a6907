"""Model files, under explicit keys, and all code for their earlier formats."""
