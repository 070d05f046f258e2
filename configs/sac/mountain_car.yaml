# SAC with pink noise on MountainCarContinuous, whose goal uncorrelated noise does not find.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env: {id: MountainCarContinuous-v0, num_envs: 4}
    total_steps: 50_000
    gamma: 0.999
    temperature: 0.1
    tau: 0.02
    replay:
      capacity: 50_000
      batch_size: 128
      warmup_steps: 8_000
      steps: 16
      updates: 8
      n_steps: 5
      noise_steps: 64
    network: {hidden_sizes: [64, 64], normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 10_000}
    runtime: {epoch_steps: 4096}
