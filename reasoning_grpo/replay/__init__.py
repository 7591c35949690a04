"""Training a run again on its own records, to prove that it happened."""
