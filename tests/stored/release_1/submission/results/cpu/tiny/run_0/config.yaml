format_version: 1
benchmark: tiny
division: closed
seed: 192307043
max_steps: 48
prompts_per_step: 8
output_dir: null
resume: false
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
data:
  train: word_problems:train
  eval: word_problems:eval
  question_column: null
  answer_column: null
  holdout: 1000
  eval_limit: null
  max_prompt_tokens: 64
  train_sha256: 70204bea9de0709d0de7b357eaa5fd4536bb909746aba29005a8025b6a46dcfe
  eval_sha256: 36f020de6f05c276db430f55e9cfe91fd9cd6531af206af58ae13c86bc787ee1
prompt:
  template: '<|im_start|>user

    {question} Reply with one equation.<|im_end|>

    <|im_start|>assistant

    '
  chat: false
rollout:
  max_new_tokens: 24
  temperature: 1.0
  stop_at_newline: true
  max_lag: 0
  max_logprob_gap: null
verifier:
  extract: last_number
selection:
  strategy: balanced
  group_size: 4
  candidates: 8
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
  kl_weight: 0.0
optimizer:
  learning_rate: 2.0e-05
  warmup_steps: 0
  beta1: 0.9
  beta2: 0.999
  epsilon: 1.0e-08
  weight_decay: 0.0
  clip_norm: 1.0
  updates_per_step: 1
eval:
  target: 0.6
  provisional: false
  first_samples: 128
  every_samples: 64
submission:
  org: reference
  platform: cpu
  status: onprem
system:
  ranks: 1
  nodes: 1
  rollout_ranks: 0
  shard_ranks: null
  engine: transformers
  precision: fp32
  micro_batch_tokens: null
  skip_zero_advantage: true
  activation_checkpointing: false
  compile: false
  engine_tensor_parallel: null
  engine_expert_parallel: false
  engine_sequences: 256
  engine_memory: 0.4
  engine_cpu_cache_gib: 0.5
  verifier_workers: 2
  profile_steps: []
  sync_bucket_mib: 64.0
  device_memory_gib: null
  checkpoint_every: 0
  checkpoints_kept: 2
