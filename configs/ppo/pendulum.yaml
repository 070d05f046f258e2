# PPO on Pendulum.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: Pendulum-v1, num_envs: 8}
    total_steps: 98_304  # whole rollouts within 100,000
    gamma: 0.95
    rollout:
      steps: 128
      epochs: 10
      minibatch_size: 256
      gae_lambda: 0.9
      normalize_advantages: false
      normalize_returns: true
    network: {activation: relu, initial_std: 0.7, unit_free: false}
    optimizer:
      lr: {start: 1.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 0.5
