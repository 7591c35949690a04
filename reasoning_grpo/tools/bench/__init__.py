"""Measure and tune speed on synthetic work: `bench` and `tune`."""
