import pytest
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import GradClipAlgorithmType

from rl_lightning.config.assembly import build_trainer, trainer_arguments
from rl_lightning.core.errors import InputError


def test_classes_are_built_by_short_name_and_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_hooks.py").write_text(
        "import lightning\n"
        "class Hook(lightning.Callback):\n"
        "    def __init__(self, size: int = 1):\n"
        "        self.size = size\n"
    )
    arguments = trainer_arguments(
        {
            "callbacks": [
                {"class_path": "EarlyStopping", "init_args": {"monitor": "eval/mean_return"}},
                {"class_path": "my_hooks.Hook", "init_args": {"size": 3}},
            ],
            "strategy": {"class_path": "DDPStrategy", "init_args": {"start_method": "popen"}},
            "max_time": {"minutes": 5},
        }
    )
    assert isinstance(arguments["callbacks"][0], EarlyStopping)
    assert arguments["callbacks"][1].size == 3
    assert type(arguments["strategy"]).__name__ == "DDPStrategy"
    assert arguments["max_time"] == {"minutes": 5}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_epoch": 1}, "trainer.max_epoch: unknown setting; did you mean max_epochs"),
        ({"max_epochs": "many"}, "trainer.max_epochs: .*many"),
        ({"max_epochs": -5}, "max_epochs"),
        ({"devices": None}, "trainer.devices: should have a value"),
        ({"precision": "bf17"}, "trainer.precision: .*bf16-mixed"),
        ({"accelerator": "quantum"}, "accelerator.*quantum"),
        ({"gradient_clip_val": -1}, "trainer.gradient_clip_val: should be at least 0"),
        ({"gradient_clip_val": float("nan")}, "trainer.gradient_clip_val"),
        ({"accumulate_grad_batches": 0}, "trainer.accumulate_grad_batches"),
        ({"max_time": "soon"}, "DD:HH:MM:SS"),
        ({"max_time": {"fortnights": 1}}, "fortnights"),
        ({"callbacks": [{"class_path": "nowhere.Hook"}]}, "trainer.callbacks: .*nowhere"),
        ({"callbacks": [{"class_path": "EarlyStopping"}]}, "trainer.callbacks: .*monitor"),
        ({"callbacks": [{"class_path": "Timer", "init_args": {"x1": 1}}]}, "callbacks: .*x1"),
        ({"strategy": "ddp_spawn", "accelerator": "cpu"}, "trainer.strategy: .*use ddp"),
    ],
)
def test_mistakes_are_refused_in_one_line(section, message):
    with pytest.raises(InputError, match=message) as refusal:
        build_trainer(trainer_arguments(section))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("limit", [1, 1.0, 0.5, 3])
def test_a_count_of_batches_stays_a_count_and_a_share_a_share(limit):
    parsed = trainer_arguments({"limit_train_batches": limit})["limit_train_batches"]
    assert (parsed, type(parsed)) == (limit, type(limit))


def test_a_string_enum_reaches_the_trainer_as_it_is():
    section = {"gradient_clip_algorithm": GradClipAlgorithmType.NORM}
    assert trainer_arguments(section) == section
