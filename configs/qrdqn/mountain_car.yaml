# QR-DQN on MountainCar.
seed_everything: 0
model:
  class_path: rl_lightning.QRDQN
  init_args:
    env: {id: MountainCar-v0}
    total_steps: 120_000
    gamma: 0.98
    epsilon: {start: 1.0, end: 0.03, fraction: 0.1}
    huber_delta: 20.0  # with 1, some seeds never learn from the rare goal
    target_every: 480
    replay: {capacity: 30_000, batch_size: 128, steps: 80, updates: 24, n_steps: 5}
    network: {hidden_sizes: [128, 128], quantiles: 10, normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 4.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 10.0
