# A2C with settings that suit most small tasks. For another, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.A2C
  init_args:
    env:
      id: CartPole-v1
      num_envs: 16
    total_steps: 300_000
    # As by default. Written out, so that an override can change one part of a schedule.
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
trainer:
  gradient_clip_val: 0.5
