# PPO with action masks. Taxi gives them in info["action_mask"], so nothing here turns them on.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: Taxi-v4
      num_envs: 8
    total_steps: 100_000
    gamma: 0.95
    entropy_weight: 0.02
    rollout:
      steps: 256
      epochs: 4
      minibatch_size: 512
      gae_lambda: 0.8
      normalize_returns: true
    network:
      hidden_sizes: [64]
    optimizer:
      lr: 1.0e-2
    evaluation:
      every: 50_000
      episodes: 50
trainer:
  gradient_clip_val: 0.5
