"""The vendor's tools: `doctor`, `bench` and `tune`."""
