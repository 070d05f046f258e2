# PPO for 64 to 16,384 envs of a robot. For your task, change env and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.point_mass:PointMass-v0
      num_envs: 256
    total_steps: 1_000_000
    gamma: 0.99
    kl: {lr_target: 0.02}
    rollout:
      steps: 24
      epochs: 5
      minibatch_size: 256
      minibatch_per_env: 3  # eight minibatches an epoch
    network:
      hidden_sizes: [256, 128, 128]
      activation: elu
      initial_std: 0.5
    optimizer:
      lr: 5.0e-4
    evaluation:
      every: 500_000
trainer:
  gradient_clip_val: 1.0
