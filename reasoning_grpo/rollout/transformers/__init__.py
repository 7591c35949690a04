"""A small engine for machines without vLLM, tuned for CPUs. A port to a GPU need not read it."""
