format_version: 1
benchmark: sevens
division: open
seed: 1
max_steps: 2
prompts_per_step: 3
output_dir: null
resume: false
model:
  name: example/miniature
  revision: null
  sha256: null
data:
  train: /example/train.jsonl
  eval: /example/eval.jsonl
  question_column: null
  answer_column: null
  holdout: 1000
  eval_limit: null
  max_prompt_tokens: 64
  train_sha256: null
  eval_sha256: null
prompt:
  template: '{question}'
  chat: true
  system: null
  chat_options: {}
rollout:
  max_new_tokens: 6
  temperature: 1.0
  stop_at_newline: true
  max_lag: 2
  segments: 3
  max_logprob_gap: null
verifier:
  extract: last_number
  reward: null
  reward_seconds: 10.0
  failure_reward: 0.0
  solved_at: 1.0
selection:
  strategy: balanced
  group_size: 4
  candidates: 32
  min_candidates: null
  bounds:
  - 0.0
  - 1.0
loss:
  baseline: group
  normalize: true
  clip_low: 0.2
  clip_high: 0.28
  importance_cap: 2.0
  kl_weight: 0.1
  kl_cap: null
  objective: gspo
  aggregation: token_mean
  importance_mask: null
  importance_bounds: null
  mask_truncated: false
optimizer:
  learning_rate: 0.003
  warmup_steps: 0
  beta1: 0.9
  beta2: 0.999
  epsilon: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
  updates_per_step: 1
  mini_batches: 1
  dither: false
  freeze_routers: false
eval:
  target: 0.9
  provisional: true
  first_samples: 0
  every_samples: 24
  samples: null
submission:
  org: reference
  platform: unnamed
  status: onprem
system:
  device: auto
  ranks: 1
  nodes: 1
  rollout_ranks: 0
  shard_ranks: null
  expert_ranks: null
  keep_gathered: null
  engine: transformers
  trainer: fsdp
  trainer_options: {}
  precision: fp32
  micro_batch_tokens: null
  skip_zero_advantage: true
  activation_checkpointing: false
  compile: false
  engine_tensor_parallel: null
  engine_expert_parallel: false
  engine_sleeps: null
  engine_devices: 0
  engine_sequences: 256
  engine_memory: 0.4
  engine_cpu_cache_gib: 0.5
  engine_batch_invariant: false
  engine_options: {}
  verifier_workers: 2
  profile_steps: []
  profile_ranks:
  - 0
  numa_binding: null
  trackers: []
  peak_tflops: null
  sync_bucket_mib: 64.0
  device_memory_gib: null
  checkpoint_every: 2
  checkpoint_last: false
  stall_seconds: 600.0
  checkpoint_seconds: 3600.0
  checkpoints_kept: 2
bench:
  median_tokens: null
  spread: 0.5
  problem_spread: 0.0
  min_tokens: 1
  prompt_tokens: 128
  accuracy: 0.5
evaluate:
  samples: null
