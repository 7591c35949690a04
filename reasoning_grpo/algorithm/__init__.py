"""The mathematics of a step: pure functions, with no I/O and nothing distributed."""
