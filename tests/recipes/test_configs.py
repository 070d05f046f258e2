"""The configs for particular tasks run, here for a moment each."""

import gymnasium
import pytest
import torch

from benchmarks.recipes import RefuseIllegal
from rl_lightning import InputError, load_policy
from rl_lightning.config.command_line import load_config
from rl_lightning.envs.config import EnvConfig
from rl_lightning.envs.make import make_env
from rl_lightning.runs.training import train

pytestmark = pytest.mark.usefixtures("folder_with_store")

ON_POLICY = ["--model.env.num_envs=1", "--model.rollout.steps=32"]
OFF_POLICY = ["--model.replay={capacity: 100, batch_size: 8, warmup_steps: 16}"]


def fit_briefly(name, *overrides, trust_code=False):
    """Train for a few steps, and require that the saved policy can act in the environment."""
    short = ["--model.total_steps=32", "--model.evaluation.every=null"]
    config = load_config(["--config", name, *short, *overrides])
    policy = load_policy(train(config, quiet=True).checkpoint, trust_code=trust_code)
    env = make_env(EnvConfig(**config["model"]["init_args"]["env"]))
    observation, info = env.reset(seed=0)
    assert policy.act(observation, action_mask=info.get("action_mask")) in env.action_space
    return policy


@pytest.mark.parametrize(
    ("name", "overrides", "needs"),
    [
        ("recipes/minimal_ppo.yaml", ON_POLICY, None),
        ("recipes/reward_streams.yaml", ON_POLICY, None),
        ("recipes/curiosity.yaml", ON_POLICY, None),
        ("recipes/dqn.yaml", OFF_POLICY, None),
        ("recipes/portfolio.yaml", ON_POLICY, None),
        ("ppo/cue_recall.yaml", ON_POLICY, None),
        ("pixels.yaml", OFF_POLICY, None),
        ("rainbow.yaml", OFF_POLICY, None),
        ("her.yaml", OFF_POLICY, None),
        pytest.param(
            "sac/point_maze.yaml",
            [*OFF_POLICY, "--model.env.num_envs=1"],
            "gymnasium_robotics",
            marks=pytest.mark.slow,
        ),
        pytest.param("pqn/minatar.yaml", ON_POLICY, "minatar", marks=pytest.mark.slow),
        ("ppo/taxi.yaml", ON_POLICY, None),
        ("ppo/lunar_lander.yaml", ON_POLICY, "Box2D"),
        ("ppo/half_cheetah.yaml", ON_POLICY, "mujoco"),
        ("ppo/minigrid.yaml", ON_POLICY, "minigrid"),
        ("ppo/pong.yaml", ON_POLICY, "ale_py"),
        ("dqn/pong.yaml", OFF_POLICY, "ale_py"),
    ],
)
def test_trains_and_saves_a_policy_that_acts(name, overrides, needs):
    if needs:
        pytest.importorskip(needs)
    fit_briefly(name, *overrides)


@pytest.mark.parametrize("name", ["ppo/locomotion.yaml", "sac/locomotion.yaml"])
@pytest.mark.parametrize("envs", [64, pytest.param(16_384, marks=pytest.mark.slow)])
def test_the_configs_for_many_envs_need_only_an_env_and_a_budget(name, envs):
    sizes = [f"--model.env.num_envs={envs}", f"--model.total_steps={max(10_200, 2 * envs)}"]
    config = load_config(["--config", name, *sizes, "--model.evaluation.every=null"])
    assert torch.load(train(config, quiet=True).checkpoint)["global_step"] > 0


def test_a_student_on_a_tensor_simulator_reads_no_privileged_key():
    short = ["--model.env.num_envs=4", "--model.total_steps=96", "--model.evaluation.every=null"]
    of_teacher = [
        "--model.env.id=examples.blind_point_mass:BlindPointMass-v0",
        "--model.network.observation_keys=[privileged]",
    ]
    teacher = train(load_config(["--config=ppo/locomotion.yaml", *short, *of_teacher]), quiet=True)
    taught = f"--model.teacher.checkpoint={teacher.checkpoint}"
    student = train(load_config(["--config=ppo/student.yaml", *short, taught]), quiet=True)
    assert [field.key for field in load_policy(student.checkpoint).fields] == ["policy"]


def test_the_student_finds_its_teacher_and_then_needs_it_no_more():
    with pytest.raises(InputError, match=r"teacher\.checkpoint"):
        fit_briefly("recipes/with_teacher.yaml", *ON_POLICY)
    teacher = fit_briefly("recipes/teacher.yaml", *ON_POLICY)
    student = fit_briefly("recipes/with_teacher.yaml", *ON_POLICY)
    assert {field.key for field in teacher.fields} == {"order", "drift"}
    assert {field.key for field in student.fields} == {"order", "flow"}


def test_the_example_encoder_replaces_the_built_in_one():
    encoder = "--model.network.encoders.image.class_path=examples.encoder.Silhouettes"
    policy = fit_briefly("recipes/reward_streams.yaml", *ON_POLICY, encoder, trust_code=True)
    assert "Silhouettes" in {type(module).__name__ for module in policy.modules()}


def test_the_taxi_study_would_notice_an_illegal_action():
    env = RefuseIllegal(gymnasium.make("Taxi-v4"))
    _, info = env.reset(seed=0)
    with pytest.raises(AssertionError, match="illegal"):
        env.step(info["action_mask"].argmin())
