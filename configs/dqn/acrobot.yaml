# DQN on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env: {id: Acrobot-v1, num_envs: 4}
    total_steps: 100_000
    double: false
    epsilon: {start: 1.0, end: 0.1, fraction: 0.12}
    target_every: 240
    replay: {capacity: 50_000, batch_size: 128, steps: 20, updates: 24, n_steps: 2}
    network: {hidden_sizes: [128, 128]}
    optimizer:
      lr: {start: 1.5e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 10.0
