# DQN with memory. With --model.network.memory null it can only guess, and scores 0.25.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env: {id: examples.cue_recall:CueRecall-v0, num_envs: 4}
    total_steps: 12_000
    gamma: 0.9
    epsilon: {start: 1.0, end: 0.2, fraction: 0.5}
    target_every: 256
    replay: {capacity: 15_000, batch_size: 192, steps: 16, updates: 3, sequence_length: 12, burn_in: 6, n_steps: 1}
    network: {hidden_sizes: [32], memory: gru, memory_size: 32, normalize_observations: false, unit_free: false}
    optimizer:
      lr: 5.0e-3
    evaluation: {every: 4_000}
trainer:
  gradient_clip_val: 10.0
