# Three agents share one policy, and have to cover three landmarks. Needs pettingzoo and mpe2.
# For a central critic (MAPPO), add: --model.network.critic_observation_keys '[observation, state]'
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: mpe2.simple_spread.simple_spread.parallel_env
      num_envs: 16
    total_steps: 300_000
    gamma: 0.9
    entropy_weight: 0.01
    rollout:
      steps: 25
      epochs: 10
      minibatch_size: 400
      gae_lambda: 0.9
      normalize_returns: true
    network:
      hidden_sizes: [64, 64]
      normalize_observations: true
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 100_000
      episodes: 32
trainer:
  gradient_clip_val: 0.5
