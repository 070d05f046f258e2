# PPO that sells an order, with its features drawn towards those of a teacher that sees the future.
# Train recipes/teacher.yaml first, in the same folder.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.order_execution:OrderExecution-v0
      num_envs: 8
    total_steps: 50_000
    gamma: 1.0
    teacher:
      checkpoint: mlruns/OrderExecution-v0/teacher/last.ckpt
      feature_weight: 0.1
    dual_clip: 3.0
    kl: {weight: 0.5, target: 0.01}
    value_clip: 10.0
    value_weight: 0.5
    entropy_weight: 0.01
    rollout:
      steps: 128
      epochs: 4
      minibatch_size: 256
      normalize_returns: true
    network:
      observation_keys: [order, past]
      shared: true
    optimizer:
      lr: 1.0e-3
    evaluation:
      episodes: 200
trainer:
  gradient_clip_val: 0.5
