# 4 nodes of 8 H100s, with training and rollout colocated. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 4x8xh100
system:
  device: cuda
  nodes: 4
  ranks: 32
  device_memory_gib: 79
  peak_tflops: 989 # the SXM form, dense bfloat16
  expert_ranks: 8
  activation_checkpointing: true
  engine_memory: 0.6
  engine_expert_parallel: true # so a weight sync sends each rank only its own experts
  sync_bucket_mib: 512
