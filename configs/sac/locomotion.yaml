# SAC for 64 to 16,384 envs of a robot. For your task, change env and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: examples.point_mass:PointMass-v0
      num_envs: 256
    total_steps: 100_000
    gamma: 0.98
    temperature: 0.01
    entropy_per_entry: -0.5
    actor_every: 2
    tau: 0.01
    replay:
      capacity: 2_000_000
      batch_size: 256
      batch_per_env: 1
      warmup_steps: 10_000
      early_episode_steps: 100
      steps: 1
      updates: 8
    network:
      residual: true
      hidden_sizes: [128, 128]
      critic_hidden_sizes: [128, 256]
      layer_norm: true
      batch_norm: true
      weight_norm: true
      atoms: 51
    optimizer:
      # With so few updates, an actor as quick as its critics climbs their errors.
      lr: {start: 3.0e-4, end: 1.0e-4}
      critic_lr: {start: 1.0e-3, end: 1.0e-4}
    evaluation:
      every: 100_000
    runtime:
      epoch_steps: 10_000
