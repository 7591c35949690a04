"""Check logs against the rules."""
