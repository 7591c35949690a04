# 64 nodes of 8 H100s, disaggregated: the last 16 nodes only generate. Not yet run or tuned on that hardware.
format_version: 1
submission:
  platform: 64x8xh100
system:
  device: cuda
  nodes: 64
  ranks: 512
  rollout_ranks: 128
  device_memory_gib: 79
  peak_tflops: 989 # the SXM form, dense bfloat16
  micro_batch_tokens: 4096
  activation_checkpointing: true
  engine_memory: 0.85
  engine_expert_parallel: true
  sync_bucket_mib: 512
