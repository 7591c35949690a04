"""The sharded policy and its update."""
