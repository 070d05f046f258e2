# SAC that corrects your controller, and explores gently. Give controller.player, and change env.
seed_everything: 0
model:
  class_path: rl_lightning.SAC
  init_args:
    env:
      id: examples.two_tanks:TwoTanks-v0
    controller:
      authority: 0.2
    total_steps: 20_000
    gamma: auto
    temperature: 0.01
    entropy_per_entry: -1.0
    actor_every: 2
    replay:
      batch_size: 128
      warmup_steps: 1_000
      steps: 4
      updates: 4
      n_steps: 1
    network:
      hidden_sizes: [64, 64]
      critic_hidden_sizes: [128, 128]
      layer_norm: true
    evaluation:
      every: 4_000
      max_share: 0.5
