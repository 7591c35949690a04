"""How a model is laid out on a system, and the memory that takes."""
