"""Reading back what a run wrote, which may have been edited since. Nothing here is on the clock."""
