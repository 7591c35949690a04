"""What the loop writes to: the run folder, and the formats of all that it holds."""
