# A model of half a million parameters learns to find a hidden number in five turns. It needs no download.
format_version: 1
benchmark: guess
max_steps: 64
prompts_per_step: 16

model:
  name: reasoning-grpo/guess  # in configs/models/, from scripts/pretrain_guess_model.py
  sha256: d89ea7399f5e736a642539bcc852bcc13a710d9817afd518702dafe4af3e9af8

data:
  train: hidden_numbers:train
  eval: hidden_numbers:eval
  max_prompt_tokens: 8
  train_sha256: bfc03f823aa9ceedc8beb79fef059601e42ef28489efe1ee306af68024f59867
  eval_sha256: 2d2b0e1bb3bbb914cd4eb1455b6d0fc0c38e648a1bedcb19c587c2d04364b31e

prompt:
  chat: false
  template: "{question}\n"

environment:
  name: guess
  max_turns: 5

rollout:
  max_new_tokens: 72

selection:
  strategy: balanced
  group_size: 4
  candidates: 8
  bounds: [0, 1]

optimizer:
  learning_rate: 3e-4
  dither: true

eval:
  target: 0.8
  provisional: false
  samples: 1
  first_samples: 768
  every_samples: 128

system:
  micro_batch_tokens: 2048  # a CPU's default suits a larger model

bench:
  # Fitted to the reference runs, whose episodes sample 42 tokens and use 74% of their slots.
  median_tokens: 42
  spread: 0.13
  turns: 4
  reply_tokens: 1
  accuracy: 0.64
