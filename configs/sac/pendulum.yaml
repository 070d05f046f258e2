# SAC on Pendulum.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env: {id: Pendulum-v1}
    total_steps: 20_000
    gamma: 0.98
    tau: 0.02
    replay: {capacity: 25_000, batch_size: 128, steps: 16, updates: 8, n_steps: 2}
    network: {hidden_sizes: [64, 64], normalize_observations: false, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 4_000}
    runtime: {epoch_steps: 1_000}
