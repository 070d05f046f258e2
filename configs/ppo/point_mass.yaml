# PPO on 4,096 envs of a simulator that is written in torch.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.point_mass:PointMass-v0
      num_envs: 4096
      info_metrics: [distance]
    total_steps: 2_000_000
    gamma: 0.95
    rollout: {steps: 16, epochs: 4, minibatch_size: 4096, gae_lambda: 0.9, normalize_returns: true}
    network: {hidden_sizes: [64, 64], initial_std: 0.5, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 500_000, episodes: 100, metric: success_rate}
trainer:
  gradient_clip_val: 0.5
