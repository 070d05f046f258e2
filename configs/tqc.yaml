# TQC for bounded continuous actions. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.TQC
  init_args:
    env:
      id: Pendulum-v1
    total_steps: 20_000
    gamma: 0.99
    tau: 0.01
    dropped_quantiles: 2
    replay:
      capacity: 100_000
      batch_size: 128
      warmup_steps: 1_000
      steps: 8
      updates: 8
    network:
      hidden_sizes: [128, 128]
      critics: 2
      quantiles: 25
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 1.0e-4}
    evaluation:
      every: 2_000
    runtime:
      epoch_steps: 1_000
