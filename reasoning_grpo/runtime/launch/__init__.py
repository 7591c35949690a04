"""Start one process per device, build its stages, and supervise it."""
