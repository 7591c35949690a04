"""Make a series of runs and lay them out as a submission."""
