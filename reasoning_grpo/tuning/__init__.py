"""Finding fast values for the free keys, and proving that they change no mathematics."""
