# DeepSeek-R1-Distill-Qwen-1.5B on DeepScaleR, with long completions, for system=8xh100.
# It follows NeMo-RL; docs/reference/recipes.md has the differences.
format_version: 1
benchmark: deepscaler
max_steps: 240
prompts_per_step: 128

model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B

data:
  train: hub:agentica-org/DeepScaleR-Preview-Dataset:train
  question_column: problem
  answer_column: answer
  holdout: 1000
  max_prompt_tokens: 512

prompt:
  template: "{question}\nReason step by step, and put the final answer in \\boxed{}."

rollout:
  max_new_tokens: 7680 # 8,192 with the prompt

selection:
  strategy: first
  group_size: 8
  candidates: 8

loss:
  baseline: leave_one_out
  clip_high: 0.2
  importance_cap: null

optimizer:
  learning_rate: 2e-6
  warmup_steps: 50
  weight_decay: 0.01
  mini_batches: 16 # of 64 samples
  dither: true

eval:
  # PROVISIONAL: it rests on NeMo-RL's training reward, which is 0.56 at step 80. No run of ours backs it.
  target: 0.55
  provisional: true
  samples: 4
  first_samples: 102400 # step 100
  every_samples: 10240 # 10 steps

system:
  engine_options:
    # As in NeMo-RL, where Inductor's kernels and vLLM's rotary kernel gave this model spikes in its log-probs.
    compilation_config: {backend: eager, custom_ops: [all, -rotary_embedding]}

bench:
  # DeepScaleR's authors saw the mean length fall from 5,500 to 3,500. These give 4,400, and NeMo-RL's mean reward.
  median_tokens: 4000
  spread: 0.7
  accuracy: 0.52
