"""Read what a run stored back as samples and weights. Nothing in it is trusted."""
