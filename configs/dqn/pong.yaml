# DQN on Atari with the usual settings. Needs the atari extra. For another game, change env.id.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: ALE/Pong-v5
      kwargs: {frameskip: 1, obs_type: grayscale}  # the wrapper skips frames
      wrappers:
        - class_path: rl_lightning.envs.atari.AtariFrames
      reward_clip: 1.0
    total_steps: 10_000_000
    epsilon: {kind: linear, start: 1.0, end: 0.01, steps: 1_000_000}
    target_every: 1_000
    replay:
      capacity: 1_000_000  # 7.1 GB once full, in memory and in last.ckpt
      batch_size: 32
      warmup_steps: 80_000
      steps: 4
      updates: 1
      n_steps: 1
    network:
      hidden_sizes: []
      image_features: 512
      normalize_observations: false
      unit_free: false
    optimizer:
      lr: 1.0e-4
    evaluation:
      every: 250_000
      max_episode_steps: 27_000  # the emulator's own limit of 30 minutes
trainer:
  gradient_clip_val: 10.0
