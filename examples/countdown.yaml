# gsm8k's model and recipe on the task of countdown.py. No run backs the target.
benchmark: gsm8k
division: open
data:
  train: countdown.jsonl
  eval: null
  holdout: 200
  train_sha256: null
  eval_sha256: null
prompt:
  template: "{question} Use each number once, with + - * / and brackets. Put the expression in \\boxed{}."
verifier:
  reward: examples.countdown:reward
eval:
  target: 0.5
