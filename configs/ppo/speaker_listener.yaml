# One agent sees the goal and speaks, and the other moves. Each gets a policy. Needs pettingzoo.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      factory: mpe2.simple_speaker_listener_v4.parallel_env
      num_envs: 16
    total_steps: 500_000
    gamma: 0.9
    entropy_weight: 0.01
    rollout:
      steps: 25
      epochs: 5
      minibatch_size: 200
      gae_lambda: 0.9
      normalize_returns: true
    network:
      critic_observation_keys: [state]
      normalize_observations: true
      unit_free: false
    optimizer:
      lr: {kind: linear, start: 2.0e-3, end: 0.0}
    evaluation:
      every: 100_000
      episodes: 32
trainer:
  gradient_clip_val: 0.5
