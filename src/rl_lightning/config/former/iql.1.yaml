# Offline RL with IQL. Give it --model.data.source, and --model.env.id to evaluate as it goes.
seed_everything: 0
model:
  class_path: rl_lightning.IQL
  init_args:
    total_steps: 20_000  # updates
    gamma: 0.99
    expectile: 0.7
    inverse_temperature: 3.0
    tau: 0.02
    data:
      batch_size: 256
      held_out: 0.0
    network:
      hidden_sizes: [128, 128]
    optimizer:
      lr: {kind: cosine, start: 1.0e-3, end: 0.0}
    evaluation:
      every: 2_000
