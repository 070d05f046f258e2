# A2C on Pendulum.
seed_everything: 0
model:
  class_path: rl_lightning.A2C
  init_args:
    env: {id: Pendulum-v1, num_envs: 32}
    total_steps: 999_936  # whole rollouts within 1,000,000
    gamma: 0.95
    entropy_weight: 0.01
    rollout: {steps: 16, gae_lambda: 0.9, normalize_advantages: true, normalize_returns: true, scale_rewards: false}
    network: {activation: relu, initial_std: 0.5, unit_free: false}
    optimizer:
      lr: {start: 7.0e-4, end: 0.0}  # at three times this, some seeds fail
      critic_lr: {start: 1.0e-2, end: 0.0}
    evaluation: {every: 100_000}
trainer:
  gradient_clip_val: 0.5
