"""Estimate memory and step time without loading a weight: `plan`."""
