# PPO on MuJoCo's Hopper. Needs the mujoco extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: Hopper-v5, num_envs: 8}
    total_steps: 999_424  # whole rollouts within 1,000,000
    gamma: 0.995
    rollout: {steps: 512, epochs: 10, minibatch_size: 512, gae_lambda: 0.95, normalize_returns: true}
    network: {initial_std: 0.5, unit_free: false}
    optimizer:
      lr: {start: 1.0e-3, end: 0.0}
    evaluation: {every: 250_000, episodes: 5}
trainer:
  gradient_clip_val: 0.5
