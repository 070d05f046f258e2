# SAC with hindsight in the U-maze, with sparse rewards. It needs the robotics extra.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: gymnasium_robotics:PointMaze_UMaze-v3
      kwargs: {continuing_task: false}
      num_envs: 4
    total_steps: 40_000
    gamma: 0.98
    temperature: 0.01
    tau: 0.05
    replay:
      capacity: 50_000
      batch_size: 128
      warmup_steps: 4_000
      steps: 16
      updates: 8
      n_steps: 3
      hindsight: 0.8
      noise_steps: 64
    network: {hidden_sizes: [64, 64], normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 10_000}
    runtime: {epoch_steps: 4096}
