"""Rows of cells as plain text, Markdown or CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]
"""The first row is the header."""


def printable(text: str) -> str:
    """Spell out line breaks and terminal control codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and setting names are full of them.
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def text_table(rows: Rows) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown_table(rows: Rows) -> str:
    header, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _spreadsheet_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    is_number = re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not is_number
    return "'" * is_formula + printable(value)


def csv_table(rows: Sequence[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_spreadsheet_cell, row) for row in rows)
    return output.getvalue()
