# A good policy with nothing to tune. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: auto
  init_args:
    env:
      id: CartPole-v1
    total_steps: 100_000
