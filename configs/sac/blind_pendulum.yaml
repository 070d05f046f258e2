# SAC with memory, on Pendulum without its velocity.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env: {id: examples.blind_pendulum:BlindPendulum-v0, num_envs: 4}
    total_steps: 40_000
    gamma: 0.97
    tau: 0.06
    replay:
      capacity: 41_000
      batch_size: 128
      steps: 8
      updates: 32
      n_steps: 3
      sequence_length: 4
      burn_in: 2
    network:
      hidden_sizes: [32]
      critic_hidden_sizes: [64, 64]
      layer_norm: critic
      memory: gru
      memory_size: 32
      normalize_observations: false
      unit_free: false
    optimizer:
      lr: {start: 4.0e-3, end: 0.0}
    evaluation: {every: 8_000}
    runtime: {epoch_steps: 2_000}
