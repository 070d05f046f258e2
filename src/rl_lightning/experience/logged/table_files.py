"""Logs that are a table with named columns and a row for each step: CSV and Parquet."""

import itertools
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rl_lightning.core.errors import InputError
from rl_lightning.core.validation import suggestion
from rl_lightning.experience.logged.array_files import LoadedLog
from rl_lightning.experience.logged.config import ColumnsConfig
from rl_lightning.experience.logged.log import FLAGS, PARQUET_SUFFIXES

_SNIFFED_CHARACTERS = 20_000
_MOST_ROWS_ABOVE_HEADER = 50
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_MAY_BE_THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{3})+"


class TableLog(LoadedLog):
    """Its rows are put in order, by episode and then by time."""

    def __init__(self, source: str, path: Path, columns: ColumnsConfig) -> None:
        self.source, self._meaning = source, columns
        singles = columns.reward, columns.episode, columns.terminated, columns.time
        wanted = list(
            dict.fromkeys([*columns.observations, *columns.actions, *filter(None, singles)])
        )
        read = self._read_parquet if path.suffix.lower() in PARQUET_SUFFIXES else self._read_csv
        self._table = read(path, wanted)
        """Its index has the numbers of the rows in the file, counted from 1."""
        if self._table.empty:
            raise self.error("it has no steps")
        episodes = self._put_in_order()
        arrays = {
            "observations": np.stack([*map(self._numbers, columns.observations)], 1),
            "actions": np.stack([*map(self._numbers, columns.actions)], 1),
            FLAGS[0]: self._numbers(columns.terminated) if columns.terminated else 0 * episodes,
            FLAGS[1]: np.diff(episodes, append=-1) != 0,
        }
        self._loaded = arrays | (
            {"rewards": self._numbers(columns.reward)} if columns.reward else {}
        )
        self._table = self._table[[]]
        super().__init__(source, path)

    def _read_csv(self, path: Path, wanted: list[str]) -> pd.DataFrame:
        import clevercsv

        try:
            table = clevercsv.stream_table(str(path), num_chars=_SNIFFED_CHARACTERS)
            rows = (row for row in enumerate(table, 1) if any(map(str.strip, row[1])))
            header = self._header_among(rows, wanted)
            places, cells = [header.index(name) for name in wanted], {}
            for number, row in rows:
                if any(map(str.strip, row[len(header) :])):
                    raise self.error(
                        f"row {number} has {len(row)} cells, for {len(header)} columns"
                    )
                cells[number] = [row[at].strip() if at < len(row) else "" for at in places]
        except (
            OSError,
            ValueError,
            clevercsv.Error,
            clevercsv.exceptions.NoDetectionResult,
        ) as error:
            if isinstance(error, InputError):
                raise
            raise self.error(f"it cannot be read as CSV ({error!r:.100})") from None
        return pd.DataFrame(list(cells.values()), list(cells), wanted, dtype=object)

    def _header_among(self, rows: Iterator[tuple[int, list[str]]], wanted: list[str]) -> list[str]:
        """The first row that has all the names. Any above it are a title."""
        seen: list[list[str]] = []
        for _, row in itertools.islice(rows, _MOST_ROWS_ABOVE_HEADER):
            seen.append([unicodedata.normalize("NFC", cell.strip()) for cell in row])
            if set(wanted) <= set(seen[-1]):
                break
        if not seen:
            raise self.error("it is empty")
        likeliest = max(seen, key=lambda row: len(set(wanted) & set(row)))
        self._check_names(likeliest, wanted)
        return likeliest

    def _check_names(self, header: list[str], wanted: list[str]) -> None:
        for name in wanted:
            if name not in header:
                raise self.error(f"it has no column {name}; {suggestion(name, header):.300}")
            if header.count(name) > 1:
                raise self.error(f"it has {header.count(name)} columns named {name}")

    def _read_parquet(self, path: Path, wanted: list[str]) -> pd.DataFrame:
        try:
            table = pd.read_parquet(path)
        except (OSError, ValueError) as error:
            raise self.error(f"it is damaged, or no Parquet file ({error!s:.100})") from None
        table = table.reset_index(drop=not any(table.index.names)).rename(columns=str)
        self._check_names(list(table.columns), wanted)
        return table.set_axis(range(1, len(table) + 1)).dropna(how="all")[wanted]

    def _refuse(self, cells: pd.Series, is_wrong: Any, why: str) -> None:
        if np.any(is_wrong):
            row = cells.index[np.asarray(is_wrong)].min()
            is_empty = np.ndim(cells[row]) == 0 and (pd.isna(cells[row]) or cells[row] == "")
            what = "the cell is empty" if is_empty else f"{str(cells[row])!r:.60} {why}"
            raise self.error(f"row {row}, column {cells.name}: {what}")

    def _as_numbers(self, cells: pd.Series) -> np.ndarray:
        """NaN where a cell is none."""
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(float, na_value=np.nan)
        text = cells.astype(str).str.lower().replace(_TRUTHS).str.replace("−", "-")
        has_comma = text.str.contains(",", na=False)
        is_grouped = text.str.fullmatch(_MAY_BE_THOUSANDS, na=False)
        if (is_grouped == has_comma).all() or text.str.contains(".", regex=False).any():
            why = "may have a decimal comma or a thousands separator; save it without separators"
            self._refuse(cells, has_comma & text.str.fullmatch(r"[-+\d.,]+", na=False), why)
        return np.array([*map(_number, text.str.replace(",", "."))])

    def _numbers(self, column: str) -> np.ndarray:
        numbers = self._as_numbers(cells := self._table[column])
        self._refuse(cells, ~np.isfinite(numbers), "is no finite number")
        return numbers

    def _put_in_order(self) -> np.ndarray:
        """Returns the number of each row's episode."""
        meaning, table = self._meaning, self._table
        episodes, times = np.zeros(len(table), int), np.arange(len(table))
        if meaning.episode:
            labels = table[meaning.episode]
            self._refuse(labels, labels.isna() | (labels == ""), "")
            labels = (
                labels.astype(str).str.normalize("NFKC").str.replace(r"[.,]0*$", "", regex=True)
            )
            first_spelling = labels.groupby(labels.str.casefold()).transform("first")
            self._refuse(labels, labels != first_spelling, "differs from another only in its case")
            # Padded, so that 2 comes before 10.
            episodes = pd.factorize(labels.str.rjust(labels.str.len().max()), sort=True)[0]
        if meaning.time:
            times = self._ranks(table[meaning.time])
        order = np.lexsort((times, episodes))
        self._table, episodes, times = table.iloc[order], episodes[order], times[order]
        if meaning.time:
            repeats = np.r_[False, (np.diff(times) == 0) & (np.diff(episodes) == 0)]
            fix = "" if meaning.episode else "; name the column that tells episodes apart"
            self._refuse(self._table[meaning.time], repeats, f"comes twice in one episode{fix}")
        return episodes

    def _ranks(self, times: pd.Series) -> np.ndarray:
        """Only the order counts, so day and month may be either way round if that is the same."""
        if pd.api.types.is_numeric_dtype(times) or np.isfinite(self._as_numbers(times[:1])[0]):
            return _ranked(self._numbers(str(times.name)))
        ways: list[dict[str, Any]] = [
            {"format": "ISO8601"},
            {"dayfirst": True},
            {"dayfirst": False},
        ]
        readings = []
        with warnings.catch_warnings(action="ignore"):
            for way in ways:
                readings.append(pd.to_datetime(times, errors="coerce", utc=True, **way))
                if readings[0].notna().all():
                    break
        fullest = min(readings, key=lambda dates: dates.isna().sum())
        self._refuse(times, fullest.isna(), "is neither a number nor a date like the others")
        first, *others = (_ranked(dates) for dates in readings if dates.notna().all())
        for other in others:
            why = "may have the day or the month first; write dates as 2024-01-31"
            self._refuse(times, first != other, why)
        return first

    def _given(self, column: str) -> str:
        meaning = self._meaning
        names = {"rewards": [meaning.reward], FLAGS[0]: [meaning.terminated]}
        names["observations"] = names["next_observations"] = list(meaning.observations)
        names["actions"] = list(meaning.actions)
        return f"column {' or '.join(map(str, names[column]))}" if column in names else column

    def lacks(self, array: str) -> str:
        return "data.columns names no reward"

    def place(self, row: int) -> str:
        return f"row {self._table.index[row]}"


def _number(text: str) -> float:
    """Python's own reading is exact, so a table gives the same run as the arrays it came from."""
    try:
        return float(text)
    except (TypeError, ValueError):
        return np.nan


def _ranked(values: Any) -> np.ndarray:
    return np.asarray(pd.factorize(values, sort=True)[0])
