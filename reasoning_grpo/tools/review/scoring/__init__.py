"""Score sets of runs, and rank them."""
