# PPO on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: Acrobot-v1, num_envs: 32}
    total_steps: 999_424  # whole rollouts within 1,000,000
    rollout: {steps: 128, epochs: 6, minibatch_size: 512, gae_lambda: 0.94, normalize_returns: true}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 100_000}
    network: {unit_free: false}
trainer:
  gradient_clip_val: 0.5
