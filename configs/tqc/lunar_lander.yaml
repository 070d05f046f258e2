# TQC on LunarLanderContinuous. It needs the box2d extra.
seed_everything: 0
model:
  class_path: rl_lightning.TQC
  init_args:
    # The clip, the fixed temperature and short training episodes are to keep it from hovering.
    # Logged returns stay unclipped, and evaluation has the task's own time limit.
    env:
      id: LunarLanderContinuous-v3
      kwargs: {max_episode_steps: 400}
      num_envs: 4
      reward_clip: 60
    total_steps: 200_000
    gamma: 0.995
    temperature: 0.1
    learn_temperature: false
    tau: 0.02
    dropped_quantiles: 0
    replay:
      {capacity: 200_000, batch_size: 128, warmup_steps: 5_000, steps: 16, updates: 24, n_steps: 3}
    network: {hidden_sizes: [128, 128], quantiles: 8, normalize_observations: false, unit_free: false}
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation: {every: 20_000, env_kwargs: {max_episode_steps: 1_000}}
    runtime: {epoch_steps: 4096}
