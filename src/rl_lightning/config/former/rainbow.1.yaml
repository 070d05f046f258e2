# Rainbow's parts, but for noisy layers: quantiles, double, dueling, priorities and 3-step returns.
# For another task, change env.id and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.QRDQN
  init_args:
    env:
      id: CartPole-v1
    total_steps: 60_000
    gamma: 0.99
    double: true
    epsilon: {kind: linear, start: 1.0, end: 0.02, fraction: 0.2}
    target_every: 128
    replay:
      capacity: 100_000
      batch_size: 128
      warmup_steps: 1_000
      steps: 32
      updates: 8
      n_steps: 3
      prioritized: true
      priority_exponent: 0.5
    network:
      hidden_sizes: [128, 128]
      head: dueling
      quantiles: 10
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
trainer:
  gradient_clip_val: 10.0
