# DQN with hindsight replay. For another goal env with discrete actions, change env.id and
# total_steps. For Box actions, give sac.yaml the option --model.replay.hindsight 0.8.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: examples.bit_flipping:BitFlipping-v0
    total_steps: 30_000
    gamma: 0.95
    epsilon: {kind: linear, start: 1.0, end: 0.1, fraction: 0.1}
    target_every: 256
    replay:
      capacity: 100_000
      batch_size: 128
      warmup_steps: 1_000
      steps: 32
      updates: 8
      hindsight: 0.8
      n_steps: 1
    network:
      hidden_sizes: [128, 128]
      head: dueling
      normalize_observations: true
      unit_free: true
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 1.0e-4}
trainer:
  gradient_clip_val: 10.0
