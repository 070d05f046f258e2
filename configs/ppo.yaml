# PPO with settings that suit most small tasks. For another, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: CartPole-v1
      num_envs: 8
    total_steps: 100_000
trainer:
  gradient_clip_val: 0.5
