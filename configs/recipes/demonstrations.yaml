# SAC on MountainCarContinuous, where only the goal pays, with 5 demonstrations in its replay.
# First record the data: python -m rl_lightning.examples.controllers
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    data: {source: data/mountain_car.npz, share: 0.25}
    env: {id: MountainCarContinuous-v0}
    total_steps: 5_000
    temperature: 0.1
    tau: 0.02
    replay: {batch_size: 128, warmup_steps: 1_000, steps: 16, updates: 6, n_steps: 5}
    network: {hidden_sizes: [64, 64], normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 2.0e-3, end: 2.0e-4}
    evaluation: {every: 1_000}
    runtime: {epoch_steps: 1_000}
