# The teacher for with_teacher.yaml: PPO that sells an order while seeing the hidden drift of its price.
seed_everything: 0
run:
  name: teacher
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.order_execution:OrderFlowExecution-v0
      num_envs: 8
    total_steps: 50_000
    gamma: 1.0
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
      observation_keys: [order, drift]
      shared: true
      unit_free: false
    optimizer:
      lr: 1.0e-3
    evaluation:
      episodes: 200
trainer:
  gradient_clip_val: 0.5
