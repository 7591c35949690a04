"""The update: the learner, the trainer's protocol, and our FSDP2 trainer."""
