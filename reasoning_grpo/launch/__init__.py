"""Start the loop: one process per device, with its stages, under supervision."""
