# DQN on MountainCar.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env: {id: MountainCar-v0}
    total_steps: 120_000
    gamma: 0.98
    huber_delta: null  # with the Huber loss, some seeds never find the goal
    epsilon: {start: 1.0, end: 0.03, fraction: 0.1}
    target_every: 320
    replay: {capacity: 30_000, batch_size: 128, steps: 80, updates: 24, n_steps: 5}
    network: {hidden_sizes: [128, 128], normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 4.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 10.0
