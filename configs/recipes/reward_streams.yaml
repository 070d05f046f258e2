# PPO on an image and a vector, with a value head and a discount for each of two rewards.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.catch:Catch-v0
      num_envs: 8
    total_steps: 20_000
    streams:
      catch: {source: info, gamma: 0.99, weight: 1.0}
      effort: {source: info, gamma: 0.5, weight: 0.5}
    value_clip: 0.5
    entropy_weight: 0.01
    rollout:
      steps: 64
      epochs: 4
      minibatch_size: 128
      normalize_returns: false
    network:
      hidden_sizes: [64]
      activation: relu
      image_features: 32
      shared: true
      unit_free: false
    optimizer:
      lr: 3.0e-3
trainer:
  gradient_clip_val: 0.5
