# PQN on Acrobot.
seed_everything: 0
model:
  class_path: rl_lightning.PQN
  init_args:
    env:
      id: Acrobot-v1
      num_envs: 32
    total_steps: 500_000
    gamma: 0.99
    epsilon: {kind: linear, start: 1.0, end: 0.05, fraction: 0.2}
    rollout:
      steps: 32
      epochs: 2
      minibatch_size: 256
      gae_lambda: 0.9
    network:
      hidden_sizes: [64, 64]
      layer_norm: true
      normalize_observations: true
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 50_000
    runtime:
      epoch_steps: 10_000
trainer:
  gradient_clip_val: 10.0
