# PPO on Box2D's lunar lander. Needs the box2d extra.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env: {id: LunarLander-v3, num_envs: 16}
    total_steps: 802_816  # whole rollouts
    gamma: 0.999  # the landing pays hundreds of steps after the descent begins
    entropy_weight: {start: 0.01, end: 0.0, fraction: 0.6}  # it must learn to leave the engines off
    rollout: {steps: 256, epochs: 8, minibatch_size: 512, gae_lambda: 0.98, normalize_returns: true}
    optimizer:
      lr: {start: 1.5e-3, end: 0.0}
    evaluation: {every: 200_000, episodes: 5}
    network: {unit_free: false}
trainer:
  gradient_clip_val: 0.5
