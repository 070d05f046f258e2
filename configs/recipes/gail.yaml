# GAIL on Pendulum from 20 episodes. The env's own reward has weight 0, so it is only logged.
# First record the data: python -m rl_lightning.examples.controllers
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    data: {source: data/pendulum.npz}
    streams:
      task: {weight: 0.0}
      imitation: {source: imitation}
    env: {id: Pendulum-v1, num_envs: 8}
    total_steps: 204_800
    gamma: 0.98
    entropy_weight: 0.003
    rollout:
      steps: 64
      epochs: 5
      minibatch_size: 256
      gae_lambda: 0.9
      normalize_returns: true
    network: {activation: relu, initial_std: 0.7, unit_free: false}
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation: {every: 20_480}
trainer:
  gradient_clip_val: 0.5
