# A model of half a million parameters learns to check its work and keep searching. It needs no download.
format_version: 1
benchmark: puzzle
max_steps: 80
prompts_per_step: 16

model:
  name: reasoning-grpo/puzzle  # in configs/models/, from scripts/pretrain_puzzle_model.py
  sha256: d5d1759b7a5d8a9b990340f1d17e8edd2a49aa14f782dc188b2c05b5265c41ba

data:
  train: puzzles:train
  eval: puzzles:eval
  max_prompt_tokens: 16
  train_sha256: b520e09d9679dc2f2a9126f96973a6105036360857ef6e47c70246cfbd2202f4
  eval_sha256: b720880146756394fe4e9a532462872024dbc7814e3c26751131dbff559ec56a

prompt:
  chat: false
  template: "{question}\n"

rollout:
  max_new_tokens: 384

selection:
  strategy: balanced
  group_size: 4
  candidates: 8
  bounds: [0, 1]

optimizer:
  learning_rate: 5e-4
  dither: true

eval:
  target: 0.65
  provisional: false
  samples: 1
  first_samples: 1280
  every_samples: 128

system:
  micro_batch_tokens: 2048  # a CPU's default suits a larger model

bench:
  # Fitted to the reference runs, whose steps have 8,500 tokens and use 18% of their slots.
  median_tokens: 32
  spread: 1.25
  min_tokens: 20
  accuracy: 0.39
