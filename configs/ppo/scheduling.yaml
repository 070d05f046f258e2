# PPO that picks one of a varying number of jobs. It trains on up to 10, and can play any number.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.scheduling:Scheduling-v0
      kwargs: {jobs: 10, fewest: 4}
      num_envs: 16
    total_steps: 60_000
    gamma: 1.0
    rollout: {steps: 64, epochs: 4, minibatch_size: 256, normalize_returns: true}
    network: {choose_from: observation, entity_layers: 1, normalize_observations: true, unit_free: true}
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation:
      every: 20_000
      episodes: 50
      baselines: [random]
trainer:
  gradient_clip_val: 0.5
