# PQN: Q(lambda) on parallel envs, with no replay. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.PQN
  init_args:
    env:
      id: CartPole-v1
      num_envs: 32
    total_steps: 500_000
    # As by default. Written out, so that an override can change one part of a schedule.
    epsilon: {kind: linear, start: 1.0, end: 0.05, fraction: 0.2}
    optimizer:
      lr: {kind: linear, start: 1.0e-3, end: 0.0}
trainer:
  gradient_clip_val: 10.0
