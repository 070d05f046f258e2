# QR-DQN on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.QRDQN
  init_args:
    env: {id: Acrobot-v1, num_envs: 4}
    total_steps: 100_000
    epsilon: {start: 1.0, end: 0.02, fraction: 0.12}
    huber_delta: 10.0
    target_every: 80
    # With n_steps: 3, values reach their floor before some seeds have found the goal.
    replay: {capacity: 100_000, batch_size: 128, steps: 20, updates: 80, n_steps: 1}
    network: {hidden_sizes: [128, 128], quantiles: 10, normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 10.0
