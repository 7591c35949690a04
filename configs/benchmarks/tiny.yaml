# A small workload that exercises the whole pipeline on a laptop. It makes no claim about reasoning.
format_version: 1
benchmark: tiny
max_steps: 48
prompts_per_step: 8

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  sha256: 72cae6073b0abe5fe5ee4f8e4954a2f9b2cf60fd69d180a9e521875d0646c25c

data:
  train: word_problems:train
  eval: word_problems:eval
  max_prompt_tokens: 64
  train_sha256: 70204bea9de0709d0de7b357eaa5fd4536bb909746aba29005a8025b6a46dcfe
  eval_sha256: 36f020de6f05c276db430f55e9cfe91fd9cd6531af206af58ae13c86bc787ee1

prompt:
  # Written out, because the model's chat template would add a system prompt as long as the question.
  chat: false
  template: "<|im_start|>user\n{question} Reply with one equation.<|im_end|>\n<|im_start|>assistant\n"

rollout:
  max_new_tokens: 24
  stop_at_newline: true

verifier:
  extract: last_number

selection:
  strategy: balanced
  group_size: 4
  candidates: 8
  bounds: [0, 1]

optimizer:
  learning_rate: 2e-5
  dither: true

eval:
  target: 0.6
  provisional: false
  first_samples: 448
  every_samples: 64

bench:
  # Fitted to the reference runs, whose steps have 1,080 tokens and use 71% of their slots.
  median_tokens: 17
  spread: 0.2
  prompt_tokens: 40
  accuracy: 0.32
