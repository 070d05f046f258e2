# PPO on MountainCar.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: MountainCar-v0, num_envs: 16}
    total_steps: 999_424  # whole rollouts within 1,000,000
    rollout: {steps: 64, epochs: 4, minibatch_size: 512, gae_lambda: 0.95, scale_rewards: true, normalize_returns: false}
    network: {activation: tanh, unit_free: false}  # with ReLU it may never find the goal
    optimizer:
      lr: {start: 5.0e-3, end: 0.0}
    evaluation: {every: 100_000}
trainer:
  gradient_clip_val: 0.5
