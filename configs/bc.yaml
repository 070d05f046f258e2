# Behaviour cloning. Give it --model.data.source, and --model.env.id to evaluate as it goes.
seed_everything: 0
model:
  class_path: rl_lightning.BC
  init_args:
    total_steps: 5_000  # updates
    data: {}
