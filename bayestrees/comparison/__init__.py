"""Model comparison on shared splits: fits, metrics and the verdict. `report` draws the results."""
