# TQC on LunarLanderContinuous. It needs the box2d extra.
seed_everything: 0
model:
  class_path: rl_lightning.TQC
  init_args:
    env: {id: LunarLanderContinuous-v3}
    total_steps: 200_000
    tau: 0.01
    replay:
      {capacity: 200_000, batch_size: 256, warmup_steps: 5_000, steps: 16, updates: 8, n_steps: 3}
    network: {hidden_sizes: [128, 128], quantiles: 15}
    optimizer:
      lr: {start: 1.0e-3, end: 0.0}
    evaluation: {every: 20_000}
