"""What runs a job: launching, supervision, logging, checkpoints and the run folder."""
