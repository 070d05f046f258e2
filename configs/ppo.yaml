# PPO with settings that suit most small tasks. For another, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: CartPole-v1
      num_envs: 8
    total_steps: 100_000
    gamma: 0.99
    clip_range: 0.2
    entropy_weight: 0.0
    rollout:
      steps: 128
      epochs: 10
      minibatch_size: 256
      gae_lambda: 0.95
      normalize_returns: true
    network:
      hidden_sizes: [64, 64]
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
trainer:
  gradient_clip_val: 0.5
