# PPO on MuJoCo with the usual settings. Needs the mujoco extra. For another task, change env.id.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: HalfCheetah-v5
    total_steps: 1_000_000
    rollout:
      steps: 2_048
      epochs: 10
      minibatch_size: 64
      scale_rewards: true
    optimizer:
      lr: {kind: linear, start: 3.0e-4, end: 0.0}
      kwargs: {eps: 1.0e-5}
    evaluation:
      every: 50_000
trainer:
  gradient_clip_val: 0.5
