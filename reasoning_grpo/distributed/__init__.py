"""The ranks' roles, and what passes between them."""
