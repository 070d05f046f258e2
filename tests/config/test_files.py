import pytest

from rl_lightning.config.command_line import find_config, load_config, packaged_configs, read_config
from rl_lightning.core.errors import InputError
from rl_lightning.settings.syntax import dump_yaml, parse_value, parse_yaml

CLEAN = "# réglages\nmodel:\n  total_steps: 1000000\n  lr: 0.0003\n"
SETTINGS = {"model": {"total_steps": 1_000_000, "lr": 0.0003}}


def read(tmp_path, content):
    path = tmp_path / "mes réglages.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_config(find_config(str(path)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends_read_alike(tmp_path, encoding, newline):
    assert read(tmp_path, CLEAN.replace("\n", newline).encode(encoding)) == SETTINGS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 0.0003),
        ("3E-4", 0.0003),
        ("1e6", 1_000_000),
        ("2.5e5", 250_000),
        ("1_000_000", 1_000_000),
        ("010", 10),
        ("-3", -3),
        ("1.0", 1.0),
        (".5", 0.5),
        ("-.inf", float("-inf")),
        ("null", None),
        ("false", False),
        ("'1e6'", "1e6"),
        ("00:01:30:00", "00:01:30:00"),
        ("2024-01-02", "2024-01-02"),
        ("16-mixed", "16-mixed"),
        ("my_module:MyEnv-v0", "my_module:MyEnv-v0"),
        ("[32,32]", [32, 32]),
        ("{a: 1e3}", {"a": 1000}),
    ],
)
def test_values_mean_what_they_look_like_and_survive_a_dump(text, value):
    for found in (
        parse_yaml(f"key: {text}\n", "file")["key"],
        parse_value(text, "--key"),
        parse_yaml(dump_yaml({"key": value}), "file")["key"],
    ):
        assert found == value
        assert type(found) is type(value)


def test_a_command_line_value_is_not_cut_at_yaml_punctuation():
    assert parse_value("data #2: final.csv", "--key") == "data #2: final.csv"


def test_aliases_and_merge_keys_work(tmp_path):
    config = read(tmp_path, "a: &shared {x: 1, y: 2}\nb:\n  <<: *shared\n  y: 3\n")
    assert config["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
DEEP_BY_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60))
LONG = "x" * 200_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  gamma: 0.9\n  gamma: 0.8\n", "line 3: gamma is already set on line 2"),
        ("model:\n  gamma:\n  lr: 1\n", "line 2: gamma has no value"),
        ("model:\n  sizes:\n    - 1\n    -\n", "line 4: a list item has no value"),
        ("model:\n\tgamma: 0.9\n", "line 2: YAML allows no tabs"),
        ("model:\n  gamma:\xa00.9\n", "line 2: there is a no-break space"),
        ("model:\n  gamma: [1\n", "line 3: while parsing a flow sequence"),
        ("a: 1\n---\nb: 2\n", "line 2: expected a single document"),
        ("a: 1\nb: \x01\n", "line 2: special characters"),
        ("a: 1\n# é\n".encode("cp1252"), "line 2: not Unicode text"),
        ("a: !!python/object/apply:os.getpid []\n", "line 1: could not determine a constructor"),
        ("a: !!int x\n", "does not fit its tag"),
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("- 1\n", "should hold keys"),
        pytest.param(BOMB, "limit of 100,000 values", id="alias bomb"),
        pytest.param("a: &a [*a]\n", "50 levels", id="alias loop"),
        pytest.param("a: " + "[" * 900 + "]" * 900, "nested too deeply", id="deep"),
        pytest.param("a: " + "{a: " * 400 + "1" + "}" * 400, "50 levels", id="deep mappings"),
        pytest.param("a:\n" + "- " * 400 + "1", "50 levels", id="deep blocks"),
        pytest.param(DEEP_BY_ALIASES, "50 levels", id="deep by aliases"),
        pytest.param(f"a: &a {LONG}\nb: [{'*a,' * 20_000}]", "1,000,000 char", id="long alias"),
        pytest.param(f"a: &a {LONG}\nb: [{'{*a : 1},' * 99}]", "1,000,000 char", id="long keys"),
        pytest.param(f"a: [{'1,' * 400_000}]", "limit of 100,000 values", id="many values"),
        pytest.param("a: " + "1" * 8000, "limit of 300 digits", id="long number"),
        pytest.param("a: !!float ''", "does not fit its tag", id="empty number"),
        pytest.param("#" * 1_000_001, "limit of 1,000,000 bytes", id="huge"),
    ],
)
def test_slips_are_refused_with_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=f"réglages.yaml.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("digits", ["1" * 300_000, "1_" * 150_000, "1." + "1" * 300_000], ids=len)
def test_a_long_near_miss_of_a_number_is_text(digits):
    """A pattern that backtracks would take an hour over these."""
    assert parse_value(f"{digits}x", "--key") == f"{digits}x"
    assert "x" in dump_yaml({"key": f"{digits[:50_000]}x"})


@pytest.mark.parametrize(
    "option",
    [
        "--model.env.kwargs.a=" + "[" * 400 + "]" * 400,
        "--model.env.kwargs" + ".a" * 400 + "=1",
        f"--model.env.kwargs.a=[&a {LONG[:50_000]}, {'*a,' * 20_000}]",
        "--model.gamma=" + "1" * 8000,
    ],
    ids=len,
)
def test_the_command_line_has_the_same_limits(option):
    with pytest.raises(InputError, match="limit") as refusal:
        load_config([option])
    assert len(str(refusal.value)) < 150


def test_a_name_is_a_file_first_and_then_a_packaged_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, path in packaged_configs().items():
        assert find_config(name) == find_config(f"configs/{name}") == path
    assert find_config("ppo") == packaged_configs()["ppo.yaml"]
    with pytest.raises(InputError, match=r"did you mean ppo\.yaml"):
        find_config("pop.yaml")
    (tmp_path / "ppo.yaml").write_text(CLEAN)
    assert read_config(find_config("ppo.yaml")) == SETTINGS
