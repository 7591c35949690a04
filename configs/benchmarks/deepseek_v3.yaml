# DeepSeek-V3 on OpenMathInstruct-2, after the recipe proposed to MLCommons in mlcommons/training pull request 856.
# It is meant for system=64x8xh100.
format_version: 1
benchmark: deepseek_v3
max_steps: 50
prompts_per_step: 128

model:
  name: deepseek-ai/DeepSeek-V3-Base

data:
  train: hub:nvidia/OpenMathInstruct-2:train_1M
  holdout: 1000
  max_prompt_tokens: 512

prompt:
  chat: false
  template: "Reason step by step, and put the final answer in \\boxed{}.\n\nProblem: {question}\n\nSolution:"

rollout:
  max_new_tokens: 3584 # 4,096 with the prompt
  temperature: 0.95
  max_lag: 1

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
  learning_rate: 1.2e-6
  warmup_steps: 6
  weight_decay: 0.01
  freeze_routers: true
  dither: true

eval:
  # PROVISIONAL: a guess. The proposal states no target, and no run backs this one.
  target: 0.6
  provisional: true
  first_samples: 81920 # step 20
  every_samples: 20480 # 5 steps

bench:
  # NeMo-RL's timed step of the instruction-tuned model has 744 tokens per sample. These give 760 with the prompt.
  median_tokens: 560
