# DQN with hindsight on 15 bits. With --model.replay.hindsight null it does not find the goal.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: examples.bit_flipping:BitFlipping-v0
      kwargs: {bits: 15}
      num_envs: 8
    total_steps: 20_000
    gamma: 0.9
    epsilon: {start: 1.0, end: 0.1, fraction: 0.1}
    target_every: 256
    replay: {capacity: 50_000, batch_size: 128, steps: 8, updates: 8, hindsight: 0.8, n_steps: 1}
    network: {hidden_sizes: [256], head: dueling, normalize_observations: true, unit_free: false}
    optimizer:
      lr: {start: 3.0e-3, end: 1.0e-4}
    evaluation: {every: 5_000}
trainer:
  gradient_clip_val: 10.0
