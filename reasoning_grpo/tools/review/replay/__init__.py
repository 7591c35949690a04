"""Train a run again on its records, to confirm within rounding that it happened as logged."""
