# A laptop. One rank uses all its cores.
format_version: 1
submission:
  platform: cpu
system:
  device: cpu
  ranks: 1
  precision: fp32
