# IQL on Pendulum, from 100 random and 100 middling episodes. The env only evaluates.
# First record the data: python -m rl_lightning.examples.controllers
seed_everything: 0
model:
  class_path: rl_lightning.IQL
  init_args:
    data:
      source: [data/pendulum_random.npz, data/pendulum_middling.npz]
      held_out: 0.0
    env: {id: Pendulum-v1}
    total_steps: 4_000  # updates
    tau: 0.02
    network: {hidden_sizes: [64, 64], unit_free: false}
    optimizer:
      lr: {kind: cosine, start: 3.0e-3, end: 0.0}
    evaluation: {every: 1_000}
