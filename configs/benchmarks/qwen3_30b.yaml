# Qwen3-30B-A3B, a mixture-of-experts model, on OpenMathInstruct-2, for system=4x8xh100.
# It follows NeMo-RL; docs/reference/recipes.md has the differences.
format_version: 1
benchmark: qwen3_30b
max_steps: 200
prompts_per_step: 64

model:
  name: Qwen/Qwen3-30B-A3B

data:
  train: hub:nvidia/OpenMathInstruct-2:train_1M
  holdout: 1000
  max_prompt_tokens: 512

prompt:
  template: "{question}\nReason step by step, and put the final answer in \\boxed{}."

rollout:
  max_new_tokens: 3584 # 4,096 with the prompt

selection:
  strategy: first
  group_size: 32
  candidates: 32

loss:
  baseline: leave_one_out
  clip_high: 0.2
  importance_cap: 2
  kl_weight: 0.01
  kl_cap: 10
  kl_gradient: exact

optimizer:
  learning_rate: 3e-7
  warmup_steps: 50
  weight_decay: 0.01
  freeze_routers: true
  dither: true

eval:
  # PROVISIONAL: a guess. The recipe has a published speed and no published curve, and no run backs this.
  target: 0.6
  provisional: true
  samples: 2
  first_samples: 163840 # step 80
  every_samples: 20480 # 10 steps

bench:
  # NeMo-RL's timed step has 3,203 tokens per sample. These give a mean completion of about 3,100.
  median_tokens: 3584
  spread: 0.45
