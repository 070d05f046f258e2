# Clone 10 CartPole episodes. recipes/after_cloning.yaml carries on from the result.
# First record the data: python -m rl_lightning.examples.controllers
seed_everything: 0
model:
  class_path: rl_lightning.BC
  init_args:
    data: {source: data/cartpole.npz}
    env: {id: CartPole-v1}
    total_steps: 1_000  # updates
    optimizer:
      lr: {kind: cosine, start: 3.0e-3, end: 0.0}
    evaluation: {every: 500}
    network: {unit_free: false}
