# DQN with a slowly following target network, and one update for each env step. It takes a
# minute or two; dqn.yaml is the quick config for this task.
seed_everything: 0
model:
  class_path: rl_lightning.DQN
  init_args:
    env:
      id: CartPole-v1
    total_steps: 30_000
    gamma: 0.99
    # With few random actions a good policy never falls. All actions then look alike, and the
    # greedy one drifts off the track.
    epsilon: {kind: exponential, start: 0.9, end: 0.5, steps: 1_000}
    tau: 0.05
    target_every: 10
    replay:
      capacity: 30_000  # a smaller one forgets every fall once the policy is good
      batch_size: 128
      warmup_steps: 256
      steps: 1
      updates: 1
      # The target follows in 200 updates, so one-step returns reach the end of the track too late.
      n_steps: 8
    network:
      hidden_sizes: [256, 256, 256]
      activation: relu
      head: dueling
      unit_free: false
    optimizer:
      name: AdamW
      lr: {start: 6.0e-4, end: 0.0}
      kwargs: {amsgrad: true}
    evaluation:
      every: 2_000
trainer:
  gradient_clip_algorithm: value
  gradient_clip_val: 100
