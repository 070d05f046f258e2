# ppo/pong.yaml on EnvPool, which preprocesses frames itself. Needs the envpool extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: Pong-v5
      backend: envpool
      kwargs: {repeat_action_probability: 0.25}  # sticky actions, as in ALE/Pong-v5
      reward_clip: 1.0
      num_envs: 8
    total_steps: 10_000_000
    clip_range: 0.1
    entropy_weight: 0.01
    rollout:
      steps: 128
      epochs: 4
      minibatch_size: 256
      normalize_returns: false
    network:
      hidden_sizes: []
      image_features: 512
      shared: true
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.5e-4, end: 0.0}
      kwargs: {eps: 1.0e-5}
    evaluation:
      every: 250_000
      deterministic: false  # a greedy policy may never serve
trainer:
  gradient_clip_val: 0.5
