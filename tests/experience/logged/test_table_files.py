import unicodedata

import lightning
import numpy as np
import pandas as pd
import pytest

from rl_lightning import BC, IQL, InputError
from rl_lightning.experience.logged.config import SourceConfig
from rl_lightning.experience.logged.formats import open_logs
from rl_lightning.experience.logged.reading import read_steps
from tests.algorithms.running import assert_same_weights, fit
from tests.experience.logged.tables import policy_for

COLUMNS = {
    "observations": ["room", "outside °C"],
    "actions": ["power"],
    "reward": "comfort",
    "episode": "day",
    "terminated": "tripped",
    "time": "when",
}


def frame():
    """Three days of four rows, and the second ends with a trip."""
    day, hour = np.divmod(np.arange(12), 4)
    return pd.DataFrame(
        {
            "day": day,
            "when": pd.Timestamp("2024-01-14") + pd.to_timedelta(24 * day + hour, "h"),
            "room": day + 0.25,
            "outside °C": hour - 0.5,
            "note": "a, b; c",
            "power": np.linspace(-1, 1, 12).round(2),
            "comfort": np.arange(12) + 0.5,
            "tripped": (day == 1) & (hour == 3),
        }
    )


def read(path, **columns):
    logs = open_logs(SourceConfig(source=str(path), columns=COLUMNS | columns))
    steps = read_steps(logs, policy_for(), transitions=True)
    rows = np.arange(len(steps))
    return {
        "observations": steps.observations(rows)["observation"].tolist(),
        "next": steps.transitions(rows, 1).next_observations["observation"].tolist(),
        **{key: getattr(steps, key).tolist() for key in ("actions", "rewards", "terminated")},
    }


@pytest.fixture
def clean(tmp_path):
    frame().to_csv(tmp_path / "clean.csv", index=False)
    return read(tmp_path / "clean.csv")


def test_next_observations_and_ends_are_derived(clean):
    """A day's last row has no next one, and counts only if it terminated."""
    assert clean["rewards"] == [x + 0.5 for x in (0, 1, 2, 4, 5, 6, 7, 8, 9, 10)]
    assert np.flatnonzero(clean["terminated"]).tolist() == [6]
    moves = np.delete(np.subtract(clean["next"], clean["observations"]), 6, 0)
    assert moves.tolist() == [[0, 1]] * 9


def german():
    return frame().to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")


EXPORTS = {
    "semicolons and decimal commas": lambda: german().encode(),
    "a BOM and CRLF": lambda: german().replace("\n", "\r\n").encode("utf-8-sig"),
    "a title": lambda: f"Boiler 3, January\n\n{german()}".encode(),
    "a title with its cells": lambda: f"Boiler 3;;;;;;;\n{german()}".encode(),
    "empty rows": lambda: german().replace("\n", "\n;;;;;;;\n\n").encode(),
    "tabs in UTF-16": lambda: frame().to_csv(index=False, sep="\t").encode("utf-16"),
    "quotes": lambda: frame().to_csv(index=False, quoting=1).encode(),
    "Windows-1252": lambda: german().encode("cp1252"),
    "names in capitals": lambda: german().upper().encode(),
    "joined files": lambda: (
        german().replace("\n2;", f"\n{german().splitlines()[0]}\n2;", 1).encode()
    ),
    "units": lambda: german().replace("\n", "\n;;°C;°C;;kW;;\n", 1).encode(),
    "totals": lambda: f"{german()}Total;;15;12;;0;72;\n".encode(),
    "shuffled": lambda: frame().sample(frac=1, random_state=0).to_csv(index=False).encode(),
    "an index": lambda: frame().to_csv().encode(),
    "interleaved days": lambda: frame().sort_values("outside °C").to_csv(index=False).encode(),
    "newest first": lambda: frame()[::-1].to_csv(index=False).encode(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_file_as_people_export_it_reads_like_a_clean_one(export, clean, tmp_path):
    (path := tmp_path / "my log.csv").write_bytes(EXPORTS[export]())
    assert read(path) == clean


def test_parquet_reads_like_csv(clean, tmp_path):
    frame().set_index("when").to_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet") == clean


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("room", "", "row 7, column room: the cell is empty"),
        ("power", "n/a", "row 7, column power: 'n/a' is no finite number"),
        ("comfort", "1,234", "row 7, column comfort: '1,234' may have a decimal comma"),
        ("when", "2024-01-15 00:00:00", "column when: .* comes twice"),
        ("power", "5", "row 7"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(column, cell, message, tmp_path):
    table = frame().astype(str)
    table.loc[5, column] = cell
    table.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "log.csv")


def test_missing_names_are_told(tmp_path):
    frame().to_csv(path := tmp_path / "log.csv")
    with pytest.raises(InputError, match="no column powr; did you mean power"):
        read(path, actions="powr")
    with pytest.raises(InputError, match=r"data\.columns"):
        BC(data=str(path), total_steps=1)


@pytest.mark.parametrize("algorithm", [BC, IQL])
def test_two_exports_of_one_table_train_the_same_policy(algorithm, tmp_path):
    def trained(export):
        (path := tmp_path / "log.csv").write_bytes(EXPORTS[export]())
        lightning.seed_everything(0)
        data = {"source": str(path), "columns": COLUMNS, "batch_size": 4, "held_out": 0}
        fit(model := algorithm(data=data, total_steps=5, network={"hidden_sizes": [4]}))
        return model

    assert_same_weights(trained("a title"), trained("interleaved days"))


def test_labels_that_look_alike_are_one_episode_or_are_refused(clean, tmp_path):
    table = frame().assign(day=np.repeat(["Mär 1", "Mär 2", "Mär 3"], 4))
    table.loc[5, "day"] = unicodedata.normalize("NFD", "Mär 2")
    table.to_csv(path := tmp_path / "log.csv", index=False)
    assert read(path) == clean
    table.loc[5, "day"] = "mär 2"
    table.to_csv(path, index=False)
    with pytest.raises(InputError, match=r"row 7, column day: .* only in its case"):
        read(path)


def loaded(folder, text, **columns):
    (path := folder / "log.csv").write_bytes(text.encode())
    columns = {"observations": "x", "actions": "u"} | columns
    [log] = open_logs(SourceConfig(source=str(path), columns=columns))
    return np.concatenate([chunk.columns["observations"] for chunk in log.chunks()]).tolist()


def test_a_late_quote_and_a_late_umlaut_read_like_early_ones(tmp_path):
    text = "note,x,u,alarm\n" + "ok,1,0.5,\n" * 30_000 + '"Tür ""2"" open,\n5 min",2,0.5,\n'
    assert loaded(tmp_path, text)[-2:] == [[1], [2]]
    with pytest.raises(InputError, match="row 3 has a stray or unclosed quote"):
        loaded(tmp_path, 'x,u,note\n1,0,ok\n2,0,"door\n3,0,ok\n')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x;u\n950;0,3\n1.050;0,4", [950, 1050]),
        ("x;u\n950;0.3\n1.050;0.4", [950, 1.05]),
        ("x;u\n950;0,3\n1,050;0,4", [950, 1.05]),
        ("x;u;other\n950;1;0,5\n1.050;2;0,5", [950, 1050]),
        ("x;u\n1.050,5;1\n2.000;2", [1050.5, 2000]),
        ("x;u\n1 050,5;1\n2;2", [1050.5, 2]),
        ('x,u\n950,0.3\n"1,050",0.4', [950, 1050]),
        ("x,u\n950,1\n1.050,2", [950, 1.05]),
        ("# x u\n1.0e+00 1\n2.5e+00 2", [1, 2.5]),
        ("x;u\n950;1\n1.050;2", None),
        ("x;u\n950;1\n1,050;2", None),
    ],
)
def test_a_separator_is_read_as_the_file_uses_it_or_is_refused(text, expected, tmp_path):
    if expected is None:
        with pytest.raises(InputError, match=r"row 3, column x: .* thousands"):
            loaded(tmp_path, text)
    else:
        assert loaded(tmp_path, text) == [[each] for each in expected]


@pytest.mark.parametrize(
    ("times", "order"),
    [
        (["22:00", "23:00", "00:00", "01:00"], [0, 1, 2, 3]),
        (["1:00 AM", "12:00 AM", "11:00 PM"], [2, 1, 0]),
        (["18:00", "00:00", "06:00", "12:00", "18:00"], [0, 1, 2, 3, 4]),
        (["24-01-30", "24-01-31", "24-02-01", "24-02-02"], [0, 1, 2, 3]),
        (["30.01.24", "31.01.24", "01.02.24", "02.02.24"], [0, 1, 2, 3]),
        ([f"2024-10-27 02:{minute}" for minute in (40, 55, 10, 25)], [0, 1, 2, 3]),
        ([f"11/3/2024 {hour}:00" for hour in (0, 1, 1, 2)], [0, 1, 2, 3]),
        (["2024-10-27T02:10+01:00", "2024-10-27T02:40+02:00"], [1, 0]),
        (["2024-02-01", "2024-02-02", "2024-01-30", "2024-01-31"], [2, 3, 0, 1]),
        (["30 Jan 2024", "1 Feb 2024", "31 Jan 2024", "2 Feb 2024"], [0, 2, 1, 3]),
        ([1, 3, 2, 4], [0, 2, 1, 3]),
        ([22, 23, 0, 1], None),
        ([f"2024-06-12 14:{minute}" for minute in (40, 55, 10, 25)], None),
    ],
)
def test_time_orders_rows_unless_the_clock_went_back(times, order, tmp_path):
    text = "t,x,u\n" + "".join(f"{time},{row},0.5\n" for row, time in enumerate(times))
    if order is None:
        with pytest.raises(InputError, match=r"row 4, column t: .* clock went back"):
            loaded(tmp_path, text, time="t")
    else:
        assert loaded(tmp_path, text, time="t") == [[row] for row in order]


@pytest.mark.parametrize("text", ["0.5,0.25\n0.75,0.1", "5,7\n0,1\n3,4", "1,0\n3,4"])
def test_a_row_of_data_does_not_pass_for_a_header(text, tmp_path):
    assert loaded(tmp_path, "0,1\n3,4", observations=0, actions=1) == [[3]]
    with pytest.raises(InputError, match="no header"):
        loaded(tmp_path, text, observations=0, actions=1)


def test_cells_may_hold_lists(clean, tmp_path):
    table = frame().assign(seen=list(frame()[["room", "outside °C"]].to_numpy()))
    table.to_parquet(tmp_path / "log.parquet")
    table.to_csv(tmp_path / "log.csv")
    for name in ("log.parquet", "log.csv"):
        assert read(tmp_path / name, observations="seen") == clean


def test_a_clone_with_memory_trains_on_a_few_episodes(tmp_path):
    frame().to_csv(path := tmp_path / "log.csv")
    data = {"source": str(path), "columns": COLUMNS, "batch_size": 16}
    watch = fit(BC(data=data, total_steps=2, network={"hidden_sizes": [4], "memory": "gru"}))
    assert np.isfinite(watch.curve("loss/held_out")[-1])
