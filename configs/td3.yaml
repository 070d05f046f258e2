# TD3 for bounded continuous actions. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.TD3
  init_args:
    env:
      id: Pendulum-v1
    total_steps: 20_000
