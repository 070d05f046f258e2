# A2C on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.A2C
  init_args:
    env: {id: Acrobot-v1, num_envs: 16}
    total_steps: 499_968  # whole rollouts within 500,000
    rollout: {steps: 16, gae_lambda: 0.95, normalize_advantages: true, normalize_returns: true, scale_rewards: false}
    network: {activation: tanh, unit_free: false}  # with ReLU it may never find the goal
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation: {every: 100_000}
trainer:
  gradient_clip_val: 0.5
