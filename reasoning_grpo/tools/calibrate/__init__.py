"""Make a benchmark's reference runs, and derive its target and its RCPs from them."""
