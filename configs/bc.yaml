# Behaviour cloning. Give it --model.data.source, and --model.env.id to evaluate as it goes.
seed_everything: 0
model:
  class_path: rl_lightning.BC
  init_args:
    total_steps: 5_000  # updates
    data:
      batch_size: 256
      held_out: 0.1
    network:
      hidden_sizes: [64, 64]
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: cosine, start: 3.0e-3, end: 0.0}
    evaluation:
      every: 1_000
