# A2C with settings that suit most small tasks. For another, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.A2C
  init_args:
    env:
      id: CartPole-v1
      num_envs: 16
    total_steps: 300_000
    gamma: 0.99
    rollout:
      steps: 16
      gae_lambda: 0.95
      normalize_advantages: true
      scale_rewards: true
    network:
      hidden_sizes: [64, 64]
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
trainer:
  gradient_clip_val: 0.5
