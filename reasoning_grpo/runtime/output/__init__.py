"""The run folder, and the formats of all that is written to it."""
