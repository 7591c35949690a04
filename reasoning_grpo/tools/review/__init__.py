"""Check, audit, replay, score and package runs. Only `replay` imports torch."""
