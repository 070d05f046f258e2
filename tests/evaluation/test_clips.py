import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

from rl_lightning.core.errors import InputError
from rl_lightning.envs.config import EnvConfig
from rl_lightning.evaluation.clips import record_video
from rl_lightning.evaluation.config import EvaluationConfig
from tests.diagnosis.flawed import Flawed
from tests.export.policies import make_policy

pytestmark = pytest.mark.usefixtures("empty_folder")


class Fading(Flawed):
    """Odd sides, which H.264 cannot hold as they are."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((33, 47, 3), 40 + 80 * self.time, np.uint8)


def record_two(env, name):
    policy = make_policy(Flawed.observation_space, gymnasium.spaces.Discrete(2))
    return record_video(policy, EnvConfig(factory=env), EvaluationConfig(episodes=2), Path(name))


@pytest.mark.parametrize("name", ["-a clip.mp4", "new/clip.webm", "100%d.gif"])
def test_the_file_holds_every_frame(name):
    assert record_two(Fading, name).returns == [6, 6]
    assert [str(file) for file in Path().rglob("*.*")] == [name]
    _, *frames = imageio_ffmpeg.read_frames(str(Path(name).absolute()))
    assert [frame[0] for frame in frames] == pytest.approx([40, 120, 200] * 2, abs=6)


def test_a_batch_is_recorded_by_its_first_env():
    def batch(render_mode=None):
        return gymnasium.vector.SyncVectorEnv([lambda: Fading(render_mode)] * 3)

    assert record_two(batch, "clip.mp4").returns == [6, 6]
    _, *frames = imageio_ffmpeg.read_frames(str(Path("clip.mp4").absolute()))
    assert [frame[0] for frame in frames] == pytest.approx([40, 120, 200] * 2, abs=6)


@pytest.mark.parametrize(
    ("env", "name", "message"), [(Flawed, "clip.mp4", "rgb_array"), (Fading, "clip.avi", ".webm")]
)
def test_bad_input_leaves_no_file(env, name, message):
    with pytest.raises(InputError, match=message):
        record_two(env, name)
    assert not list(Path().iterdir())


def test_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(InputError, match=r"\[video\]"):
        record_two(Fading, "clip.mp4")
