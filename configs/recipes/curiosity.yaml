# PPO with a second reward for novelty, by random network distillation, in a maze that pays
# only at its far end.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.maze:Maze-v0
      num_envs: 8
    total_steps: 50_000
    streams:
      goal: {source: reward, gamma: 0.99, weight: 2.0}
      novelty: {source: curiosity, gamma: 0.9, weight: 0.2}
    entropy_weight: 0.01
    rollout:
      steps: 128
      epochs: 4
      minibatch_size: 256
      normalize_returns: false
    optimizer:
      lr: 1.0e-3
    network: {unit_free: false}
trainer:
  gradient_clip_val: 0.5
