# ppo/half_cheetah.yaml, with the envs stepped by EnvPool. Needs the envpool extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: HalfCheetah-v5, backend: envpool, num_envs: 8}
    total_steps: 998_000  # reset steps are not counted, so this ends within 1,000,000
    gamma: 0.98
    entropy_weight: {start: 0.006, end: 0.0}  # keeps the Gaussian from narrowing too soon
    rollout: {steps: 256, epochs: 10, minibatch_size: 512, gae_lambda: 0.92, normalize_returns: true}
    network: {initial_std: 0.3, activation: relu, unit_free: false}
    optimizer:
      lr: {start: 1.0e-3, end: 0.0}
    evaluation: {every: 200_000, episodes: 5}
trainer:
  gradient_clip_val: 0.5
