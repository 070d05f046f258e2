# PQN on MinAtar's Breakout. It needs the minatar extra.
# For another game, change env.kwargs.game. The board is flattened, as an MLP learns these games
# several times as fast as the CNN on a CPU.
seed_everything: 0
model:
  class_path: rl_lightning.PQN
  init_args:
    env:
      factory: minatar.gym.BaseEnv
      kwargs: {game: breakout, use_minimal_action_set: true}
      wrappers: [gymnasium.wrappers.FlattenObservation]
      num_envs: 64
    total_steps: 3_000_000
    gamma: 0.99
    epsilon: {start: 1.0, end: 0.03, fraction: 0.1}
    rollout: {steps: 32, epochs: 2, minibatch_size: 256, gae_lambda: 0.65}
    network: {hidden_sizes: [128, 128], normalize_observations: false, unit_free: false}
    optimizer:
      lr: {start: 1.0e-3, end: 0.0}
    evaluation: {every: 500_000, max_episode_steps: 10_000}
    runtime: {epoch_steps: 50_000}
trainer:
  gradient_clip_val: 10.0
