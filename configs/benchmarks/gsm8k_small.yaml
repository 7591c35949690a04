# Qwen2.5-0.5B-Instruct on GSM8K, for system=1xh100.
# It follows a test of miles; docs/reference/recipes.md has the differences.
format_version: 1
benchmark: gsm8k_small
max_steps: 500
prompts_per_step: 32

model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  train: hub:openai/gsm8k:main:train
  eval: hub:openai/gsm8k:main:test
  max_prompt_tokens: 512
  train_sha256: 95a01e3a8640858e3ef1480e1dd19131bc505072ff620eee39d4cc6f1a41fe99
  eval_sha256: 8662ea4e60dca57158503e564255d666d54e8e46d32d442b6314c3d530d69b27

prompt:
  template: "{question}\nReason step by step, and put the final answer in \\boxed{}."

rollout:
  max_new_tokens: 1024

selection:
  strategy: first
  group_size: 8
  candidates: 8
  bounds: [0, 1]

loss:
  importance_cap: null

optimizer:
  learning_rate: 1e-6
  beta2: 0.98
  weight_decay: 0.1
  dither: true

eval:
  # PROVISIONAL: it rests on miles' test, which asks for 0.55 within 250 steps. No run of ours backs it.
  target: 0.55
  provisional: true
  first_samples: 61440 # step 240
  every_samples: 5120 # 20 steps

bench:
  # TRL's issue 6263 measured this median. The accuracy lies between the untrained model's and the target.
  median_tokens: 274
  accuracy: 0.52
