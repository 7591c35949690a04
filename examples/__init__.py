"""Tasks of a user's own."""
