"""Model-agnostic validation: splits, duplicate rows and finite-sample bounds."""
