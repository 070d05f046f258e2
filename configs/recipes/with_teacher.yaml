# PPO that sells an order from noisy order flow, led by a teacher that sees the hidden drift.
# Train recipes/teacher.yaml first, in the same folder.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.order_execution:OrderFlowExecution-v0
      num_envs: 8
    total_steps: 10_240
    gamma: 1.0
    teacher:
      checkpoint: mlruns/OrderFlowExecution-v0/teacher/last.ckpt
      feature_weight: 0.1
      action_weight: 1.0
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
      observation_keys: [order, flow]
      shared: true
      unit_free: false
    optimizer:
      lr: 1.0e-3
    evaluation:
      episodes: 200
trainer:
  gradient_clip_val: 0.5
