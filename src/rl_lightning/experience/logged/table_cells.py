"""The cells of a table as numbers, and as times that order its rows."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_LEAD = r"[-+]?[1-9]\d{0,2}"
_DATE = r"^(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?:$|[ T,_]+)(.*)"
_DATE_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%y-%m-%d", "%d-%m-%y", "%m-%d-%y")
_CLOCK = r"\d{1,2}:\d\d[\d:.,]* ?([AaPp][Mm])?"
_OFFSET = r":\d\d[\d.,]* ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)$"
_HOUR, _DAY = 3_600, 86_400
_EPOCH = pd.Timestamp(0, tz="UTC")
_FEW_JUMPS = 0.1
_CHANGE_MONTHS = (3, 4, 9, 10, 11)


class BadCell(ValueError):
    """A cell that cannot be read. Its text names the row and the column."""


def refuse(cells: pd.Series, is_wrong: Any, why: str) -> None:
    """Raise `BadCell` for the first wrong cell, if there is one. The index has the row numbers."""
    if np.any(is_wrong):
        row = cells.index[np.asarray(is_wrong)].min()
        is_empty = np.ndim(cells[row]) == 0 and (pd.isna(cells[row]) or cells[row] == "")
        what = "the cell is empty" if is_empty else f"{str(cells[row])!r:.60} {why}"
        raise BadCell(f"row {row}, column {cells.name}: {what}")


def as_number(text: str) -> float:
    """Read a number, or return NaN. Python's reading is exact, so a table equals its arrays."""
    try:
        return float(text)
    except (TypeError, ValueError):
        return np.nan


def _plain(cells: pd.Series) -> pd.Series:
    text = cells.astype(str).str.normalize("NFKC").str.lower().replace(_TRUTHS)
    text = text.str.replace("−", "-")
    is_spaced = text.str.fullmatch(_LEAD + r"([ '’]\d{3})+([.,]\d+)?", na=False)  # noqa: RUF001
    return text.mask(is_spaced, text[is_spaced].str.replace("[ '’]", "", regex=True))  # noqa: RUF001


def _uses(text: pd.Series, mark: str) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Flag where a point or comma is a decimal mark, where it groups, and where it may."""
    this, other = ("[.]", ",") if mark == "." else (",", "[.]")
    unclear, groups, decimal = (
        text.str.fullmatch(pattern, na=False)
        for pattern in (
            rf"{_LEAD}{this}\d{{3}}",
            rf"{_LEAD}({this}\d{{3}})+({other}\d+)?",
            rf"([-+]?\d*|{_LEAD}({other}\d{{3}})+){this}\d+(e[-+]?\d+)?",
        )
    )
    return decimal & ~unclear, groups & ~unclear, unclear


def _decimal_marks(columns: Iterable[pd.Series]) -> set[str]:
    """Return the decimal marks that some cell shows beyond doubt."""
    texts = [_plain(cells) for cells in columns]
    return {mark for mark in ".," if any(_uses(text, mark)[0].any() for text in texts)}


def _numbers_or_nan(cells: pd.Series, table: pd.DataFrame, delimiter: str) -> np.ndarray:
    """Read a column as numbers, with NaN for any other cell.

    A cell such as 1.050 is read as the rest of its column shows, or else of the table.
    """
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(float, na_value=np.nan)
    text = bare = _plain(cells)
    for mark, name in {".": "point", ",": "comma"}.items():
        is_decimal, groups, is_unclear = _uses(text, mark)
        if is_unclear.any() and is_decimal.any() == groups.any():
            marks = _decimal_marks(column for _, column in table.items())
            if mark == "." and len(marks) != 1 and delimiter != ";":
                marks = {"."} if delimiter == "," else marks or {"."}
            if len(marks) != 1 or _decimal_marks([cells]):
                why = f"may have a decimal {name} or a thousands separator; save it without those"
                refuse(cells, is_unclear, why)
            groups |= is_unclear & (mark not in marks)
        elif groups.any():
            groups |= is_unclear
        bare = bare.mask(groups, bare[groups].str.replace(mark, ""))
    return np.array([*map(as_number, bare.str.replace(",", ".").tolist())])


def read_numbers(cells: pd.Series, table: pd.DataFrame, delimiter: str) -> np.ndarray:
    """Read a column as [rows, entries], where each cell holds one number or a list of them."""
    first = cells.iloc[0]
    if isinstance(first, list | np.ndarray) or str(first).startswith(("[", "(")):
        lists = [*map(_entries, cells)]
        sizes = np.array([*map(len, lists)])
        refuse(cells, sizes != max(sizes[0], 1), "is not a list as long as the first row's")
        numbers = np.array(lists)
    else:
        numbers = _numbers_or_nan(cells, table, delimiter)[:, None]
    refuse(cells, ~np.isfinite(numbers).all(1), "is no finite number")
    return numbers


def _entries(cell: Any) -> list[float]:
    if isinstance(cell, list | np.ndarray):
        return [entry for each in cell for entry in _entries(each)]
    if not isinstance(cell, str):
        return [as_number(cell)]
    # In (5) or [0,5; 1,5], brackets and commas mean something else.
    if ";" in cell or re.fullmatch(r"\([^ ]*[^,]\)", cell):
        return [np.nan]
    return [as_number(_TRUTHS.get(x, x)) for x in re.findall(r"[^][(),\s]+", cell.lower())]


def _seconds(dates: pd.Series, form: str | None) -> np.ndarray:
    parsed = pd.to_datetime(dates, errors="coerce", utc=True, format=form)
    return (parsed - _EPOCH).dt.total_seconds().to_numpy(float, na_value=np.nan)


def _date_readings(text: pd.Series) -> list[np.ndarray]:
    """Return the dates in seconds, for each order of day, month and year that suits every cell."""
    parts = text.str.extract(_DATE)
    if parts[0].isna().all():
        readings = [_seconds(text, "mixed")]
    else:
        days = parts[0] + "-" + parts[1] + "-" + parts[2]
        clock = _seconds(("1970-01-01 " + parts[3]).str.strip(), "mixed")
        readings = [_seconds(days, form) + clock for form in _DATE_FORMATS]
    fullest = min(readings, key=lambda seconds: np.isnan(seconds).sum())
    refuse(text, np.isnan(fullest), "is neither a number nor a date like the others")
    return [seconds for seconds in readings if not np.isnan(seconds).any()]


def order_in_time(
    cells: pd.Series, episodes: np.ndarray, table: pd.DataFrame, delimiter: str
) -> np.ndarray:
    """Return the order of rows that are already grouped by episode."""
    text = cells.astype(str)
    is_number = np.isfinite(as_number(re.sub("[., ']", "", _plain(text[:1]).iloc[0])))
    if cells.dtype.kind in "ium" and cells.notna().all():  # a float would round nanoseconds
        return _ordered(cells, episodes, cells.to_numpy().astype(np.int64), "count")
    if is_number and not text[:1].str.match(_DATE).all():
        return _ordered(cells, episodes, read_numbers(cells, table, delimiter)[:, 0], "count")
    if text.str.fullmatch(_CLOCK).all():
        return _ordered(cells, episodes, _date_readings("1970-01-01 " + text)[0], "clock")
    readings = _date_readings(text)
    kind = "absolute" if text.str.contains(_OFFSET).all() else "local"
    kind = kind if text.str.contains(r"\d{4}|^\d+[-/.]\d+[-/.]\d").all() else "count"
    # A file is seldom in order by chance, so the readings under which it most nearly is count.
    steps = [np.diff(seconds)[np.diff(episodes) == 0] for seconds in readings]
    turns = [min((each < 0).sum(), (each > 0).sum()) for each in steps]
    if min(turns) <= _FEW_JUMPS * len(cells):
        readings = [x for x, count in zip(readings, turns, strict=True) if count == min(turns)]
    orders = []
    for seconds in readings:
        with suppress(BadCell):
            orders.append(_ordered(cells, episodes, seconds, kind))
    first, *others = orders or [_ordered(cells, episodes, readings[0], kind)]  # which raises
    for other in others:
        why = "may have the day or the month first; write dates as 2024-01-31"
        refuse(cells.iloc[first], first != other, why)
    return first


def _ordered(cells: pd.Series, episodes: np.ndarray, times: np.ndarray, kind: str) -> np.ndarray:
    """Sorts by time, but not where the clock itself may have gone back."""
    goes_on = np.diff(episodes) == 0
    steps = np.diff(times) * goes_on
    if kind == "clock":  # the shorter way round
        steps = (steps + _DAY / 2) % _DAY - _DAY / 2
        steps[steps == -_DAY / 2] *= -1
    if (steps < 0).sum() > (steps > 0).sum():  # the newest come first
        back = np.lexsort((-np.arange(len(times)), episodes))
        return back[_ordered(cells.iloc[back], episodes, times[back], kind)]
    unclear = "may be out of place, or the clock went back; sort the rows, or name no time column"
    jumps = np.flatnonzero(goes_on & (steps <= 0))
    if kind == "clock":
        spans = pd.Series(times).groupby(episodes).agg(np.ptp)
        if not (steps < 0).any():
            times = np.r_[0, steps.cumsum()]
        elif spans.max() > _DAY / 2:
            refuse(cells, np.r_[False, steps < 0], unclear)
    if kind != "absolute" and 0 < len(jumps) <= max(1, _FEW_JUMPS * len(steps)):
        around = np.r_[0, steps, 0]
        is_stray = np.maximum(around[jumps], around[jumps + 2]) > -steps[jumps]
        is_clear = is_stray | (steps[jumps] == 0)
        if kind == "local":
            # Summer time ends in spring or autumn, within four hours of a Sunday's start.
            after = pd.to_datetime(times[jumps + 1] + _HOUR, unit="s")
            may_end = (after.day_of_week == 6) & (after.hour < 5) & after.month.isin(_CHANGE_MONTHS)
            is_hour = (steps[jumps] >= -_HOUR) & (~is_stray | (steps[jumps] == 0))
            if (times % _DAY).any() and (may_end & is_hour).all():
                return np.arange(len(times))
            is_clear |= steps[jumps] < -2 * _HOUR
        refuse(cells.iloc[jumps + 1], ~is_clear, unclear)
    order = np.lexsort((times, episodes))
    repeats = np.r_[False, (np.diff(times[order]) == 0) & goes_on]
    fix = "" if episodes.any() else "; name the column that tells episodes apart"
    refuse(cells.iloc[order], repeats, f"comes twice in one episode{fix}")
    return order
