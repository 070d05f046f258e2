# SAC with memory, on Pendulum without its velocity.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env: {id: examples.blind_pendulum:BlindPendulum-v0, num_envs: 4}
    total_steps: 24_000
    gamma: 0.98
    tau: 0.03
    replay:
      capacity: 25_000
      batch_size: 192
      steps: 8
      updates: 6
      n_steps: 2
      sequence_length: 4
      burn_in: 3
    network: {hidden_sizes: [64], critic_hidden_sizes: [64, 64], memory: gru, memory_size: 32}
    optimizer:
      lr: {start: 5.0e-3, end: 0.0}
    evaluation: {every: 4_000}
    runtime: {epoch_steps: 1_000}
