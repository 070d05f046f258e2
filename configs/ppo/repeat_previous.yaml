# Name the suit of the card that was dealt four steps ago. Needs: pip install popgym
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: "popgym:popgym-RepeatPreviousEasy-v0", num_envs: 8}
    total_steps: 100_000
    gamma: 0.5
    rollout: {steps: 64, epochs: 4, minibatch_size: 128, normalize_returns: true}
    network: {hidden_sizes: [32], memory: attention, memory_size: 32, shared: true, unit_free: true}
    optimizer:
      lr: {start: 3.0e-3, end: 0.0}
    evaluation: {every: 20_000}
trainer:
  gradient_clip_val: 0.5
