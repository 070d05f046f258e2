# Three chasers and their prey, both learning. Each side is scored against random play.
# Needs pettingzoo.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: mpe2.simple_tag_v4.parallel_env
      num_envs: 16
    # Later on, the prey comes to expect good chasers, and flees the arena from random ones too.
    total_steps: 256_000
    gamma: 0.95
    entropy_weight: 0.02
    rollout:
      steps: 25
      epochs: 5
      minibatch_size: 200
      gae_lambda: 0.9
      normalize_returns: true
    network:
      # Values are the same in a mirrored arena, and a new tanh network is an odd function.
      activation: relu
      unit_free: true
      normalize_observations: true
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
    evaluation:
      every: 256_000
      episodes: 100
      baselines: [random]
trainer:
  gradient_clip_val: 0.5
