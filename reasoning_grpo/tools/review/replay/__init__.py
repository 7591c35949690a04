"""Training a run again on its own records, to confirm that it happened, within limits."""
