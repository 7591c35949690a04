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
