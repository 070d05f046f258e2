import re
from pathlib import Path

import pytest
import torch

from docs import write_configuration
from examples.expected_sarsa import ExpectedSarsa
from rl_lightning import record
from rl_lightning.config.assembly import algorithm_class
from rl_lightning.config.command_line import load_config
from tests import toys
from tests.algorithms.running import assert_same_weights, fit, small, toy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CONFIGS = sorted(str(path.relative_to(ROOT / "configs")) for path in ROOT.glob("configs/**/*.yaml"))


def test_the_configuration_page_has_every_key_as_the_code_describes_it():
    page = write_configuration.page()
    assert write_configuration.PAGE.read_text("utf-8") == page
    assert not re.search(r"\|  \|$", page, re.MULTILINE), "a key has no description"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "name", [name for name in CONFIGS if not name.startswith(("recipes", "auto"))]
)
def test_every_shipped_config_builds(name, tmp_path):
    options = ["--config", name, "--model.total_steps", "7"]
    if name == "ppo/repeat_previous.yaml":  # no extra brings POPGym
        options += ["--model.env.id", "examples.cue_recall:CueRecall-v0"]
    if name == "ppo/student.yaml":  # its teacher has to be trained first
        options += ["--model.teacher", "null"]
    if name == "plant.yaml":  # a default controller would be let loose on the user's plant
        options += ["--model.controller.player", "examples.two_tanks.PI"]
    if name in ("bc.yaml", "iql.yaml"):  # these have no data of their own
        record(lambda observation: 0, "CartPole-v1", episodes=20, output=tmp_path / "logs.npz")
        options += ["--model.data.source", str(tmp_path / "logs.npz")]
    model = load_config(options)["model"]
    assert algorithm_class(model["class_path"])(**model["init_args"]).total_steps == 7


def python_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_python_example_runs(empty_folder):
    names = {}
    exec(python_example("docs/from-stable-baselines3.md").replace("10_000", "1024"), names)
    assert names["action"] in (0, 1)


def test_the_example_algorithm_learns_and_resumes_exactly(tmp_path):
    def model():
        env, replay = toy(toys.Constant, length=5), {"n_steps": 1}
        return small(
            ExpectedSarsa,
            env=env,
            gamma=0.5,
            replay=replay,
            optimizer={"lr": 0.02},
            total_steps=1600,
        )

    fit(learned := model())  # every step pays 1, so the value is 1 / (1 − γ)
    inputs = learned.policy.normalizer({"observation": torch.ones(1, 1)})
    assert learned.policy.network(inputs).outputs.tolist() == [pytest.approx([2, 2], abs=0.1)]
    fit(whole := small(ExpectedSarsa))
    fit(small(ExpectedSarsa), max_epochs=2, save_to=tmp_path / "half.ckpt")
    fit(resumed := small(ExpectedSarsa, seed=1), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, whole)
