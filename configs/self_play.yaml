# PPO against a pool of its past selves. For another two-player game, change env.factory and
# total_steps. A step is one move of the seat that is learning.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: pettingzoo.classic.tictactoe.tictactoe.raw_env
      num_envs: 64
      agents:
        self_play:
          window: 10
          save_every: 5_000
          newest_share: 0.5
          opening_moves: 6
          opening_share: 0.6
    total_steps: 200_000
    gamma: 1.0
    entropy_weight: 0.1
    rollout:
      steps: 16
      epochs: 8
      minibatch_size: 256
      gae_lambda: 0.8
      normalize_returns: false
    network:
      hidden_sizes: [256, 256]
      activation: relu
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 20_000
      episodes: 100
trainer:
  gradient_clip_val: 0.5
