# One H100 of 80 GB, with the trainer and vLLM colocated. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 1xh100
system:
  device: cuda
  ranks: 1
  device_memory_gib: 79
  peak_tflops: 989 # the SXM form, dense bfloat16
  engine_memory: 0.5
  engine_sequences: 512
