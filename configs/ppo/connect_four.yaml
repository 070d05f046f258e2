# Connect Four by self-play. Needs the pettingzoo extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: pettingzoo.classic.connect_four.connect_four.raw_env
      num_envs: 128
      agents:
        self_play: {window: 8, save_every: 50_000, newest_share: 0.5, opening_moves: 14}
        opponents: [random, examples.board_players.win_or_block]
    total_steps: 1_500_000
    gamma: 0.9
    # With less entropy and fewer opening moves, play narrows and the policy misses easy blocks.
    entropy_weight: 0.15
    rollout:
      steps: 16
      epochs: 4
      minibatch_size: 256
      gae_lambda: 0.5
      normalize_returns: false
    network:
      hidden_sizes: [128]
      activation: relu
      shared: true
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 100_000
      episodes: 200
trainer:
  gradient_clip_val: 0.5
