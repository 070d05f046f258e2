# DQN on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env: {id: Acrobot-v1, num_envs: 4}
    total_steps: 100_000
    huber_delta: null
    epsilon: {start: 1.0, end: 0.02, fraction: 0.12}
    target_every: 80
    replay: {capacity: 100_000, batch_size: 256, steps: 20, updates: 40, n_steps: 1}
    network: {hidden_sizes: [128, 128], normalize_observations: false, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 10.0
