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
