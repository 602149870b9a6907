"""Model selection and the corrections applied after sampling. All policy on y is here."""
