"""Engines, and the workers that turn problems into graded groups."""
