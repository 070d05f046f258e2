# Offline RL with IQL. Give it --model.data.source, and --model.env.id to evaluate as it goes.
seed_everything: 0
model:
  class_path: rl_lightning.IQL
  init_args:
    total_steps: 20_000  # updates
    data: {held_out: 0.0}
