# tiny's model and problems, with the environment of calculator.py. No run backs the target.
# That model's chat template has no tools. For one that has, such as Qwen2.5's, name examples.calculator:Calculator.
benchmark: tiny
division: open
max_steps: 6
data:
  max_prompt_tokens: 96
prompt:
  chat: true
  system: Reply with one equation.
  template: "{question}"
environment:
  name: examples.calculator:TextCalculator
  max_turns: 2
rollout:
  max_new_tokens: 96
verifier:
  solved_at: 0.5  # the second try counts toward accuracy too
eval:
  target: 0.6
