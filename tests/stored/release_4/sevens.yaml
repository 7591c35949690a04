benchmark: sevens
data:
  eval: eval.jsonl
  max_prompt_tokens: 64
  train: train.jsonl
division: open
eval:
  every_samples: 24
  target: 0.9
loss:
  kl_weight: 0.1
  objective: gspo
max_steps: 2
model:
  name: example/miniature
optimizer:
  learning_rate: 0.003
prompts_per_step: 3
rollout:
  max_lag: 2
  segments: 3
  max_new_tokens: 6
  stop_at_newline: true
seed: 1
selection:
  bounds:
  - 0
  - 1
  candidates: 32
  group_size: 4
system:
  checkpoint_every: 2
  engine: transformers
  precision: fp32
verifier:
  extract: last_number
