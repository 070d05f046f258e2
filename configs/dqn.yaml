# Double DQN with 3-step returns. For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: CartPole-v1
    total_steps: 60_000
trainer:
  gradient_clip_val: 10.0
