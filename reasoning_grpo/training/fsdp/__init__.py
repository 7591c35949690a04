"""Our trainer: FSDP2, packed micro-batches and parallel experts."""
