# One H100 of 80 GB, shared by the trainer and vLLM. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 1xh100
system:
  ranks: 1
  device_memory_gib: 79
  engine_memory: 0.5
  engine_sequences: 512
