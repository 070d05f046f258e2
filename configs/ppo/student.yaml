# A recurrent student that acts, and learns what its teacher would do in its place.
# For your task, change env, teacher.checkpoint and total_steps.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.blind_point_mass:BlindPointMass-v0
      num_envs: 256
    total_steps: 300_000
    teacher:
      checkpoint: mlruns/BlindPointMass-v0/teacher/best.ckpt
      action_weight: 1.0
    rollout:
      steps: 24
      sequence_length: 24
      epochs: 5
      minibatch_size: 768
      minibatch_per_env: 3
    network:
      hidden_sizes: [128]
      activation: elu
      memory: gru
      memory_size: 128
      initial_std: 0.3
    optimizer:
      lr: {start: 2.0e-3, end: 0.0}
    evaluation:
      every: 500_000
trainer:
  gradient_clip_val: 1.0
