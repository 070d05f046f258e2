# Double DQN with a slowly following target network. At this rate and budget it learns to balance
# for a while; dqn.yaml is the config that solves the task.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: CartPole-v1
    total_steps: 10_000
    gamma: 0.99
    epsilon: {kind: exponential, start: 0.9, end: 0.05, steps: 1_000}
    tau: 0.05
    target_every: 10
    replay:
      capacity: 10_000
      batch_size: 256
      warmup_steps: 256
      steps: 4
      updates: 1
    network:
      hidden_sizes: [256, 256, 256]
      activation: relu
    optimizer:
      name: AdamW
      lr: 1.0e-4
      kwargs: {amsgrad: true}
    evaluation:
      every: 2_000
trainer:
  gradient_clip_algorithm: value
  gradient_clip_val: 100
