"""The HTTP service of a gate: a JSON API for programs and HTML pages for reviewers."""
