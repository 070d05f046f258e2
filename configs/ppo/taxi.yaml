# PPO with action masks. Taxi gives them in info["action_mask"], so nothing here turns them on.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: Taxi-v4  # Taxi-v3 before Gymnasium 1.3
      num_envs: 32
    total_steps: 300_000
    gamma: 0.95
    entropy_weight: 0.02
    rollout:
      steps: 64
      epochs: 4
      minibatch_size: 512
      gae_lambda: 0.8
      normalize_returns: true
    network:
      # A table of the 500 states. With a hidden layer, some seeds get stuck from some starts.
      hidden_sizes: []
      unit_free: false
    optimizer:
      lr: 0.1
    evaluation:
      every: 100_000
      episodes: 50
trainer:
  gradient_clip_val: 0.5
