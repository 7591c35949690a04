# One node of 8 H100s, each a trainer and an engine. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 8xh100
system:
  ranks: 8
  device_memory_gib: 79
  engine_memory: 0.6
