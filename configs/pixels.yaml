# SAC from a camera, alone or beside a state vector. For another task, change env.id and total_steps.
# One frame shows no motion, so stack a few with gymnasium.wrappers.FrameStackObservation.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: examples.camera_pendulum:CameraPendulum-v0
    total_steps: 20_000
    gamma: auto
    temperature: 0.01
    entropy_per_entry: -0.5
    actor_every: 2
    replay:
      capacity: 200_000
      batch_size: 64
      steps: 4
      updates: 4
      n_steps: 3
    network:
      augment: shift
      shared: true
      image_features: 64
      layer_norm: true
      atoms: 51
    evaluation:
      every: 4_000
