"""Saving a run, resuming it, and exporting its model."""
