# DQN on Box2D's lunar lander. Needs the box2d extra.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env: {id: LunarLander-v3, num_envs: 4}
    total_steps: 100_000
    epsilon: {start: 1.0, end: 0.05, fraction: 0.12}
    target_every: 400
    replay: {capacity: 100_000, batch_size: 128, steps: 20, updates: 16, n_steps: 5}
    network: {hidden_sizes: [128, 128], head: dueling}
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation: {every: 50_000, episodes: 5}
trainer:
  gradient_clip_val: 10.0
