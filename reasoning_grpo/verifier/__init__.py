"""Grading a completion against a gold answer, by the contract in docs/grading.md."""

# Logged with every run. It goes up with any change that can alter a verdict.
CONTRACT_VERSION = 3
