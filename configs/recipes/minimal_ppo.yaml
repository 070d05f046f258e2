# PPO at its plainest: Monte Carlo returns, and minibatches from a window of recent samples.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: CartPole-v1
    total_steps: 100_000
    gamma: 0.99
    clip_range: 0.2
    entropy_weight: 5.0e-4
    rollout:
      steps: 500
      gae_lambda: 1.0
      window: 2_000
      updates: 5
      minibatch_size: 256
      epochs: 4
      normalize_returns: false
    network:
      hidden_sizes: [32]
      unit_free: false
    optimizer:
      lr: 1.0e-2
    evaluation:
      deterministic: true
