# Qwen2.5-1.5B-Instruct on GSM8K, for one GPU or more.
# It follows AReaL; docs/reference/recipes.md has the differences.
format_version: 1
benchmark: gsm8k
max_steps: 290
prompts_per_step: 256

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
  max_new_tokens: 1024

selection:
  strategy: first
  group_size: 4
  candidates: 4

loss:
  clip_low: 0.4
  clip_high: 0.4
  importance_cap: 5

optimizer:
  learning_rate: 1.7e-5
  weight_decay: 0.017
  dither: true

eval:
  # PROVISIONAL: it rests on AReaL's curves, which peak at 0.78 to 0.80. No run of ours backs it.
  target: 0.77
  provisional: true
  first_samples: 122880 # step 120
  every_samples: 10240 # 10 steps

bench:
  # TRL's issue 6263 measured 274 and 315 tokens for two sister models. The accuracy is about that of AReaL's curves.
  median_tokens: 300
  accuracy: 0.76
