# PPO on MiniGrid. Needs the minigrid extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: MiniGrid-DoorKey-5x5-v0
      num_envs: 8
      wrappers:
        - class_path: rl_lightning.envs.minigrid.MiniGridCells
    total_steps: 60_000
    entropy_weight: 0.01
    rollout:
      steps: 128
      epochs: 4
      minibatch_size: 256
      normalize_returns: false
    network:
      observation_keys: [image, direction]  # leaves out mission, which is text
      unit_free: false
    optimizer:
      lr: 1.0e-3
    evaluation:
      deterministic: false  # with a partial view, a greedy policy can walk in circles
trainer:
  gradient_clip_val: 0.5
