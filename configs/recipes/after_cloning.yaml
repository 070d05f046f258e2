# PPO from a clone: add --init_from and the last.ckpt of recipes/cloning.yaml.
# The cloning term holds the policy while the new critic is still wrong, and then fades.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    data:
      source: data/cartpole.npz
      cloning_weight: {start: 1.0, end: 0.0, fraction: 0.5}
    env: {id: CartPole-v1, num_envs: 8}
    total_steps: 20_480
    rollout: {steps: 128, epochs: 10, minibatch_size: 256, normalize_returns: true}
    optimizer:
      lr: {start: 3.0e-4, end: 0.0}
    evaluation: {every: 2_048}
    network: {unit_free: false}
trainer:
  gradient_clip_val: 0.5
