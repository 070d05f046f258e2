"""The shipped defaults learn, as `fit` runs them."""

import lightning
import pytest

from rl_lightning import EnvConfig, EvaluationConfig, load_policy
from rl_lightning.config.command_line import load_config
from rl_lightning.evaluation.standalone import assess
from rl_lightning.runs.training import train
from tests.test_docs import python_example

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_with_store")]


def score(name, seed, *overrides):
    config = load_config(["--config", name, f"--seed_everything={seed}", *overrides])
    policy = load_policy(train(config, quiet=True).checkpoint)
    env = EnvConfig(**config["model"]["init_args"]["env"])
    mean = assess(policy, env, EvaluationConfig(episodes=100)).mean_return
    print(f"{name} {' '.join(overrides)} seed {seed}: {mean:.1f}")
    return mean


@pytest.mark.parametrize(("name", "needed"), [("ppo.yaml", 5), ("a2c.yaml", 4), ("dqn.yaml", 4)])
def test_cartpole_is_solved(name, needed):
    assert sum(score(name, seed) >= 475 for seed in range(5)) >= needed


@pytest.mark.parametrize("name", ["sac.yaml", "td3.yaml"])
@pytest.mark.parametrize("seed", range(3))
def test_pendulum_is_solved(name, seed):
    assert score(name, seed) >= -200


@pytest.mark.parametrize(
    ("name", "least"), [("qrdqn.yaml", 475), ("rainbow.yaml", 475), ("tqc.yaml", -200)]
)
def test_the_quantile_configs_solve_their_tasks(name, least):
    assert score(name, 0) >= least


@pytest.mark.parametrize("seed", range(5))
def test_bf16_learns_cartpole(seed):
    assert score("ppo.yaml", seed, "--trainer.precision=bf16-mixed") >= 475


@pytest.mark.parametrize("seed", range(5))
def test_the_readmes_python_example_solves_cartpole(seed):
    lightning.seed_everything(seed)
    names = {}
    exec(python_example("README.md"), names)
    played = assess(names["policy"], names["model"].env, EvaluationConfig(episodes=100))
    assert played.mean_return >= 475


@pytest.mark.parametrize(
    ("env_id", "steps", "least"),
    [("Acrobot-v1", 100_000, -100), ("examples.catch:Catch-v0", 20_000, 0.5)],
)
def test_ppo_learns_other_tasks_with_only_the_id_and_budget_changed(env_id, steps, least):
    assert score("ppo.yaml", 0, f"--model.env.id={env_id}", f"--model.total_steps={steps}") >= least
