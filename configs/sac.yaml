# SAC for bounded continuous actions. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: Pendulum-v1
    total_steps: 20_000
    # As by default. Written out, so that an override can change one part of a schedule.
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 1.0e-4}
