# DQN on Box2D's lunar lander. Needs the box2d extra.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    # Unclipped, the −100 of early crashes teaches it to hover. Logged returns stay unclipped.
    env: {id: LunarLander-v3, num_envs: 4, reward_clip: 30}
    total_steps: 100_000
    gamma: 0.995
    double: false
    huber_delta: null
    epsilon: {start: 1.0, end: 0.02, fraction: 0.3}
    target_every: 240
    replay: {capacity: 30_000, batch_size: 128, steps: 20, updates: 24, n_steps: 3}
    network: {hidden_sizes: [128, 128], head: dueling, normalize_observations: false, unit_free: false}
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation: {every: 50_000, episodes: 5}
trainer:
  gradient_clip_val: 10.0
