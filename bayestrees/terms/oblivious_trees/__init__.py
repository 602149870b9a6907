"""Deep oblivious trees: hard trees in which all nodes of a level share one rule."""
