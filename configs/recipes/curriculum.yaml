# PPO on a goal that is too far to find by chance, with lessons that begin close to it.
# Evaluation plays the real task. For plain training, add --model.env.lessons null.
seed_everything: 0
model:
  class_path: rl_lightning.PPO
  init_args:
    env:
      id: examples.beacon:Beacon-v0
      num_envs: 8
      info_metrics: [moves_left]
      lessons:
        distance: {values: [2, 5, 10, 20, 30], metric: rollout/success_rate, threshold: 0.8}
    total_steps: 60_000
    entropy_weight: 0.01
    rollout: {steps: 128, epochs: 4, minibatch_size: 256, normalize_returns: false}
    optimizer:
      lr: 1.0e-3
    evaluation: {metric: success_rate, episodes: 20}
    runtime: {epoch_steps: 2048}  # a lesson can end only with an epoch
    network: {unit_free: false}
trainer:
  gradient_clip_val: 0.5
