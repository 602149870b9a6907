"""Case stores, verdicts, audits and drift detection for a gate's decisions."""
