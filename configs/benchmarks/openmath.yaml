# Qwen2.5-1.5B on OpenMathInstruct-2, for one node of 8 GPUs: add system=8xh100.
# The hyperparameters follow NeMo-RL's small GRPO recipe.
format_version: 1
benchmark: openmath
max_steps: 450
prompts_per_step: 32

model:
  name: Qwen/Qwen2.5-1.5B

data:
  # A problem has many rows, so the evaluation set is split off by problem.
  train: hub:nvidia/OpenMathInstruct-2:train_1M
  holdout: 1000
  max_prompt_tokens: 512

prompt:
  # A base model stops only at <|endoftext|>. Its chat template would have it end with <|im_end|>, and run on.
  chat: false
  template: "Reason step by step, and put the final answer in \\boxed{}.\n\nProblem: {question}\n\nSolution:"

rollout:
  max_new_tokens: 512

selection:
  strategy: first
  group_size: 16
  candidates: 16

loss:
  baseline: leave_one_out
  clip_high: 0.2
  importance_cap: 2 # its source has no importance weight
  kl_weight: 0.01
  kl_cap: 10
  kl_gradient: exact

optimizer:
  learning_rate: 5e-6
  warmup_steps: 50
  weight_decay: 0.01
  dither: true

eval:
  # PROVISIONAL: a guess. No run backs it.
  target: 0.35
  provisional: true
  first_samples: 76800 # step 150
  every_samples: 5120 # 10 steps
