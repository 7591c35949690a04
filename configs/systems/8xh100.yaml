# One node of 8 H100s, with training and rollout colocated. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 8xh100
system:
  device: cuda
  ranks: 8
  device_memory_gib: 79
  peak_tflops: 989 # the SXM form, dense bfloat16
  engine_memory: 0.6
