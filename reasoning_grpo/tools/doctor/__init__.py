"""Check whether a benchmark will run here: first each host, and then a miniature model on the real ranks."""
