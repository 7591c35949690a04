"""Whether a benchmark will run here: checks of each host, and then of a miniature model on the real ranks."""
