"""Writing and checking MLPerf logs. Nothing here imports torch."""
