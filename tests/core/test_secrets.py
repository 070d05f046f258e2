import collections
import functools
import os
from pathlib import Path

import gymnasium
import pytest

from rl_lightning import open_store, train
from rl_lightning.__main__ import main
from rl_lightning.core.errors import InputError
from rl_lightning.runs.tracking.store import chosen_uri, store_name
from rl_lightning.settings.encoding import SECRET, concealed, encode_config
from tests.fitting import FOLDER, tiny

Login = collections.namedtuple("Login", "user password")
MADE_UP = "MadeUp123"
GIVEN = [
    "--model.env.id=null",
    "--model.env.factory=tests.core.test_secrets.plant",
    f"--model.env.kwargs={{api_key: {MADE_UP}a, url: 'opc.tcp://op:{MADE_UP}/b@plc.invalid'}}",
    "--model.env.wrappers=[{class_path: tests.core.test_secrets.Feed, "
    f"init_args: {{password: {MADE_UP}c, site: Springfield}}}}]",
]


def plant(api_key, url):
    assert api_key == f"{MADE_UP}a"
    return gymnasium.make("CartPole-v1")


class Feed(gymnasium.Wrapper):
    fails = False

    def __init__(self, env, password, site):
        super().__init__(env)
        self.password, self.steps = password, 0

    def step(self, action):
        self.steps += 1
        if self.fails and self.steps > 40:
            raise ConnectionError(f"login with {self.password} refused")
        return super().step(action)


def files_with(text):
    files = filter(Path.is_file, Path().rglob("*"))
    return [path for path in files if text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"password": MADE_UP},
        {"db_password": 123456},
        {"apiKey": MADE_UP.encode()},
        {"token": MADE_UP},
        {"headers": {"Authorization": f"Bearer {MADE_UP}"}},
        {"credentials": {"id": "me", "value": MADE_UP}},
        {"auth": ("me", MADE_UP)},
        {"hosts": ["a.invalid", f"mqtt://me:{MADE_UP}@b.invalid"]},
        {"feed": f"https://a.invalid/prices?day=1&api_key={MADE_UP}"},
        {"database": f"Server=a.invalid;Uid=me;Pwd={MADE_UP};"},
        {"login": Login("me", MADE_UP)},
        {"connect": functools.partial(plant, api_key=MADE_UP)},
        {"saved": f"py:({{'password': '{MADE_UP}'}},)"},
    ],
)
def test_no_secret_is_kept(kwargs):
    for kept in (repr(encode_config(kwargs)), repr(concealed(kwargs))):
        assert SECRET in kept
        assert "123" not in kept


def test_what_only_sounds_like_a_secret_is_kept():
    kwargs = {
        **{"key": "camera", "pad_token": "<pad>", "token": 3, "password": None, "author": "me"},
        **{"password_file": "~/.plc", "url": "http://plc.invalid:80/a@b", "secret": 7},
    }
    assert encode_config(kwargs) == concealed(kwargs) == kwargs


@pytest.mark.usefixtures("folder_with_store")
def test_a_run_stores_none_and_asks_for_them_again(capsys):
    run = train(tiny(*GIVEN), quiet=True)
    assert main(["export", "--ckpt_path", str(run.checkpoint), "--output", "policy.onnx"]) == 0
    with pytest.raises(InputError, match=r"does not hold env\.kwargs\.api_key \(secret\)"):
        train({"ckpt_path": run.checkpoint})
    assert main(["evaluate", str(run.checkpoint), *GIVEN[2:]]) == 0
    longer = train(tiny(*GIVEN, "--ckpt_path=last", "--model.total_steps=320"), quiet=True)
    assert (longer.run_id, longer.env_steps) == (run.run_id, 320)
    assert not files_with(MADE_UP)
    assert MADE_UP not in "".join(capsys.readouterr())
    assert Path("policy.onnx") not in files_with("Springfield")


@pytest.mark.usefixtures("folder_with_store")
def test_the_record_of_a_failure_holds_none(monkeypatch):
    monkeypatch.setattr(Feed, "fails", True)
    with pytest.raises(ConnectionError):
        train(tiny(*GIVEN), quiet=True)
    [traceback] = FOLDER.parents[1].rglob("traceback.txt")
    assert "login with *** refused" in traceback.read_text()
    assert not files_with(MADE_UP)


@pytest.mark.parametrize("written", ["a/b@c", "a%2Fb%40c"])
def test_a_servers_login_leaves_its_address(written, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:{written}@127.0.0.1:5000/team")
    assert chosen_uri() == store_name() == "http://127.0.0.1:5000/team"
    assert os.environ["MLFLOW_TRACKING_PASSWORD"] == "a/b@c"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5001")
    assert chosen_uri() == "http://127.0.0.1:5001"
    assert "MLFLOW_TRACKING_PASSWORD" not in os.environ


def test_a_password_that_reads_as_a_port_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:12/{MADE_UP}@127.0.0.1:5000")
    with pytest.raises(InputError, match="ambiguous") as refusal:
        open_store()
    assert MADE_UP not in str(refusal.value)
