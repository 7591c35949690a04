"""Recompute a run's metrics from its records."""
