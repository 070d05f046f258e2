# Offline RL with IQL. Give it --model.data.source, and --model.env.id to evaluate as it goes.
seed_everything: 0
model:
  class_path: rl_lightning.IQL
  init_args:
    total_steps: 20_000  # updates
    # As by default. Written out, so that an override can change one part of a schedule.
    optimizer:
      lr: {kind: cosine, start: 1.0e-3, end: 0.0}
    data: {held_out: 0.0}
