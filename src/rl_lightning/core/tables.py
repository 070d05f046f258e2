"""Rows of cells as plain text, Markdown or CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

Table = Sequence[Sequence[str]]
"""The first row is the header."""


def printable(text: str) -> str:
    """Spell out line breaks and terminal control codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_label(text: str) -> str:
    """Escape a text for matplotlib, which reads what stands between dollars as a formula."""
    return printable(text).replace("$", r"\$")


def escape_markdown(text: str) -> str:
    """Escape a text so that Markdown shows it as it is."""
    # An underscore inside a word is no emphasis, and setting names are full of them.
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def labelled_lines(rows: Mapping[str, str], width: int = 12) -> str:
    """Format each text after its label, indented. A text may have several lines."""
    return "\n".join(
        f"  {printable('' if index else f'{label}: '):<{width}}{printable(line)}"
        for label, text in rows.items()
        for index, line in enumerate(text.splitlines())
    )


def markdown_paragraphs(rows: Mapping[str, str], sentences: Sequence[str] = ()) -> str:
    """Format each text after its label as Markdown, and then the sentences."""
    paragraphs = [
        f"**{label}:** {escape_markdown('; '.join(text.splitlines()))}"
        for label, text in rows.items()
    ]
    return "\n\n".join([*paragraphs, *map(escape_markdown, sentences)])


def text_table(rows: Table) -> str:
    """Format rows as aligned columns of plain text."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown_table(rows: Table) -> str:
    """Format rows as a Markdown table."""
    header, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _spreadsheet_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    is_number = re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not is_number
    return ("'" if is_formula else "") + printable(value)


def csv_table(rows: Sequence[Sequence[object]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_spreadsheet_cell, row) for row in rows)
    return output.getvalue()
