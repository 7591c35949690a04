# Qwen2.5-1.5B-Instruct on GSM8K, for one GPU.
format_version: 1
benchmark: gsm8k
max_steps: 200
prompts_per_step: 32

model:
  name: Qwen/Qwen2.5-1.5B-Instruct

data:
  train: hub:openai/gsm8k:main:train
  eval: hub:openai/gsm8k:main:test
  max_prompt_tokens: 512
  train_sha256: 95a01e3a8640858e3ef1480e1dd19131bc505072ff620eee39d4cc6f1a41fe99
  eval_sha256: 8662ea4e60dca57158503e564255d666d54e8e46d32d442b6314c3d530d69b27

prompt:
  template: "{question}\nReason step by step, and put the final answer in \\boxed{}."

rollout:
  max_new_tokens: 512

verifier:
  extract: boxed

selection:
  strategy: balanced
  group_size: 8
  candidates: 16
  bounds: [0, 1]

optimizer:
  learning_rate: 2e-6
  warmup_steps: 5

eval:
  # PROVISIONAL: set a little under a published result of GRPO on this model. No run of ours backs it.
  target: 0.76
  provisional: true
  every_samples: 2560
