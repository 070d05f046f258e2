# PPO with memory. With --model.network.memory null it can only guess, and scores 0.25.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.cue_recall:CueRecall-v0
      num_envs: 8
    total_steps: 30_000
    entropy_weight: 0.05  # with less, one answer can die out before its cue is learned
    rollout:
      steps: 64
      epochs: 4
      minibatch_size: 256
      sequence_length: 16
      normalize_returns: false
    network:
      hidden_sizes: [32]
      memory: gru
      memory_size: 32
      unit_free: false
    optimizer:
      lr: 3.0e-3
    evaluation:
      episodes: 100
trainer:
  gradient_clip_val: 0.5
