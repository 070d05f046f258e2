"""Logs that are a table with named columns and a row for each step: CSV and Parquet."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import chardet
import numpy as np
import pandas as pd

from rl_lightning.core.validation import suggestion
from rl_lightning.experience.logged.array_files import LoadedLog
from rl_lightning.experience.logged.config import ColumnsConfig
from rl_lightning.experience.logged.log import DURATIONS, FLAGS, PARQUET_SUFFIXES
from rl_lightning.experience.logged.table_cells import (
    BadCell,
    as_number,
    order_in_time,
    read_numbers,
    refuse,
)

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_DELIMITERS = ",;\t| "
_MOST_ROWS_ABOVE_HEADER = 1_000
_VALUE = re.compile(r"\W*(\d|(true|false|yes|no)\b)", re.IGNORECASE)
_TOTAL = re.compile("(totals?|sum|summe|average|mean):?", re.IGNORECASE)


def _folded(name: str) -> str:
    """Strip a name of what differs between exports: case, spacing, and NumPy's leading #."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removeprefix("# ").split())


def _rows(lines: list[str], delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with its number. Quotes are as in RFC 4180."""
    number = 0
    try:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, row in enumerate(rows, 1):
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
    except csv.Error as error:
        if strict:
            raise BadCell(f"row {number + 1} has a stray or unclosed quote ({error})") from None


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(np.isfinite(as_number(cell.replace(",", "."))) for cell in cells if cell)


class TableLog(LoadedLog):
    """A CSV or Parquet file, whose rows are put in order by episode and then by time."""

    def __init__(
        self, source: str, path: Path, columns: ColumnsConfig, duration: str | None = None
    ) -> None:
        self._duration = duration
        self.source, self._meaning, self._delimiter = source, columns, ","
        singles = columns.reward, columns.episode, columns.terminated, columns.time, duration
        self._wanted = [*columns.observations, *columns.actions, *filter(None, singles)]
        read = self._read_parquet if path.suffix.lower() in PARQUET_SUFFIXES else self._read_csv
        try:
            self._table = read(path)
            """Its index has the numbers of the rows in the file, counted from 1."""
            self._loaded = self._arrays()
        except BadCell as error:
            raise self.error(str(error)) from None
        self._table = self._table[[]]
        super().__init__(source, path, duration)

    def _read_csv(self, path: Path) -> pd.DataFrame:
        try:
            data = path.read_bytes()
            found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) or 1)
            lines = list(io.StringIO(data.decode(found["encoding"] or "utf-8"), newline=""))
        except OSError as error:
            raise self.error(f"it cannot be read: {error.strerror or error}") from None
        except UnicodeError:
            raise self.error("it is no text in UTF-8, UTF-16 or Windows-1252") from None
        self._delimiter, first, header = self._find_header(lines)
        cells, width = {}, len(header)
        for number, row in _rows(lines, self._delimiter, strict=True):
            if number > first and any(row[width:]):
                raise self.error(f"row {number} has {len(row)} cells, for {width} columns")
            # The header comes again where files were joined.
            if number > first and (row != header or _are_numbers(row)):
                cells[number] = row[:width] + [""] * (width - len(row))
        numbers = list(cells)
        if len(numbers) > 2:  # a spreadsheet may have a row of units, and one of totals
            top, last = (" ".join(cells[numbers[at]]).split() for at in (0, -1))
            if not any(map(_VALUE.match, top)):
                del cells[numbers[0]]
            if _TOTAL.fullmatch(last[0]) and last[0] not in cells[numbers[-2]]:
                del cells[numbers[-1]]
        return pd.DataFrame(list(cells.values()), list(cells), header, dtype=object)

    def _find_header(self, lines: list[str]) -> tuple[str, int, list[str]]:
        """Return the delimiter, number and cells of the first row with the names.

        A title may precede.
        """
        wanted = set(map(_folded, self._wanted))
        rows = [
            (delimiter, *row)
            for delimiter in _DELIMITERS
            for row in itertools.islice(
                _rows(lines, delimiter, strict=False), _MOST_ROWS_ABOVE_HEADER
            )
        ]
        if not rows:
            raise self.error("it is empty")
        # Of the rows that have as many of the names, the first.
        delimiter, number, header = max(
            rows, key=lambda row: (len(wanted & set(map(_folded, row[2]))), -row[1], len(row[2]))
        )
        if _are_numbers(header) or _are_numbers(wanted):
            above = (row for by, at, row in rows if by == delimiter and at < number)
            names = [name for name in header if name]
            counts = [[*map(str, range(n, n + len(names)))] for n in (0, 1)]  # as pandas names them
            if any(len(row) == len(header) and all(row) for row in above) or (
                _are_numbers(names) and names not in counts
            ):
                raise self.error("it has no header with those names; add a row that names columns")
        return delimiter, number, header[delimiter == " " and header[0] == "#" :]

    def _read_parquet(self, path: Path) -> pd.DataFrame:
        try:
            table = pd.read_parquet(path)
        except (OSError, ValueError) as error:
            raise self.error(f"it is damaged, or no Parquet file ({error!s:.100})") from None
        table = table.reset_index(drop=not any(table.index.names)).rename(columns=str)
        return table.set_axis(range(1, len(table) + 1)).dropna(how="all")

    def _column(self, name: str) -> pd.Series:
        header = list(self._table.columns)
        places = [at for at, each in enumerate(header) if each == name]
        places = places or [at for at, each in enumerate(header) if _folded(each) == _folded(name)]
        if not places:
            raise self.error(f"it has no column {name}; {suggestion(name, header):.300}")
        if len(places) > 1:
            raise self.error(f"it has {len(places)} columns named {name}")
        return self._table.iloc[:, places[0]]

    def _numbers(self, *names: str) -> np.ndarray:
        return np.hstack(
            [read_numbers(self._column(name), self._table, self._delimiter) for name in names]
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        meaning = self._meaning
        if not min([len(self._column(name)) for name in self._wanted]):
            raise self.error("it has no steps")
        episodes = self._episodes()
        order = np.argsort(episodes, kind="stable")
        if meaning.time:
            times = self._column(meaning.time).iloc[order]
            order = order[order_in_time(times, episodes[order], self._table, self._delimiter)]
        self._table, episodes = self._table.iloc[order], episodes[order]
        optional = {"rewards": meaning.reward, DURATIONS: self._duration}
        return {
            "observations": self._numbers(*meaning.observations),
            "actions": self._numbers(*meaning.actions),
            FLAGS[0]: self._numbers(meaning.terminated) if meaning.terminated else 0 * episodes,
            FLAGS[1]: np.diff(episodes, append=-1) != 0,
        } | {array: self._numbers(name) for array, name in optional.items() if name}

    def _episodes(self) -> np.ndarray:
        """Return the number of each row's episode."""
        if not self._meaning.episode:
            return np.zeros(len(self._table), int)
        labels = self._column(self._meaning.episode)
        refuse(labels, labels.isna() | (labels == ""), "")
        # 1.0 is 1, but 1.000 may be a thousand.
        labels = labels.astype(str).str.normalize("NFKC").str.replace("[.,]0?0?$", "", regex=True)
        first_spelling = labels.groupby(labels.str.casefold()).transform("first")
        refuse(labels, labels != first_spelling, "differs from another only in its case")
        # Padded, so that 2 comes before 10.
        return pd.factorize(labels.str.rjust(labels.str.len().max()), sort=True)[0]

    def _given(self, column: str) -> str:
        meaning = self._meaning
        names = {
            "rewards": [meaning.reward],
            FLAGS[0]: [meaning.terminated],
            DURATIONS: [self._duration],
        }
        names["observations"] = names["next_observations"] = list(meaning.observations)
        names["actions"] = list(meaning.actions)
        return f"column {' or '.join(map(str, names[column]))}" if column in names else column

    def lacks(self, array: str) -> str:
        return "data.columns names no reward"

    def place(self, row: int) -> str:
        return f"row {self._table.index[row]}"
