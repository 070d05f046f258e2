# Three chasers and their prey, both learning. Each side is scored against random play.
# Needs pettingzoo.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: mpe2.simple_tag_v4.parallel_env
      num_envs: 16
    total_steps: 400_000
    gamma: 0.9
    entropy_weight: 0.01
    rollout:
      steps: 25
      epochs: 5
      minibatch_size: 400
      gae_lambda: 0.9
      normalize_returns: true
    network:
      unit_free: true
      normalize_observations: true
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 200_000
      episodes: 100
      baselines: [random]
trainer:
  gradient_clip_val: 0.5
