# SAC for when env steps cost far more than updates. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: Pendulum-v1
    total_steps: 5_000
    gamma: auto
    temperature: 1.0  # the actor then commits only once the critics look some way ahead
    entropy_per_entry: -0.5
    actor_every: 2
    tau: 0.01
    replay:
      capacity: 1_000_000
      batch_size: 128
      warmup_steps: 1_000
      early_episode_steps: 100
      steps: 2
      updates: 4
      # Longer returns spread news faster, but mislead while the replay is mostly of poor play.
      n_steps: {start: 1, end: 3, fraction: 0.4}
    network:
      hidden_sizes: [128, 128]
      critic_hidden_sizes: [128, 128, 128]
      layer_norm: true
      batch_norm: true
      weight_norm: true
      atoms: 51
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 1.0e-4}
    evaluation:
      every: 1_000
      max_share: 0.2
    runtime:
      epoch_steps: 1_000
