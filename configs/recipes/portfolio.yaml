# A2C that spreads wealth over three assets. Its actions are weights that sum to 1, and it is
# scored on prices that it has never trained on.
seed_everything: 0
model:
  class_path: rl_lightning.A2C
  init_args:
    env:
      id: examples.portfolio:Portfolio-v0
      kwargs: {price_seed: 0}
      num_envs: 8
    total_steps: 60_000
    gamma: 0.9
    rollout:
      steps: 8
      gae_lambda: 1.0
      normalize_advantages: false
      scale_rewards: false
    network:
      hidden_sizes: [64, 64]
      activation: tanh
      head: simplex
      unit_free: false
    optimizer:
      lr: 4.0e-4
      critic_lr: 4.0e-3
      actor_clip: 0.5
      critic_clip: 0.5
    evaluation:
      every: 20_000
      episodes: 50
      env_kwargs: {price_seed: 1}
