"""Formatting of summaries as plain text and HTML."""

import html
from collections.abc import Callable, Iterator
from typing import Any

from milmd_dask.errors import redact_urls

type SummaryFields = dict[str, Any]

_MAX_ITEMS = 12
_MAX_NAME_LENGTH = 40


class SummaryTable(dict[str, SummaryFields]):
    """Named rows with the same columns. They are nested objects in JSON, and aligned columns in text."""

    def __init__(self, rows: dict[str, SummaryFields], index_label: str = "") -> None:
        super().__init__(rows)
        self.index_label = index_label


def sanitize_line(text: object) -> str:
    """Return one line with redacted URLs and escaped control characters, which could move the cursor."""
    line = " ".join(redact_urls(str(text)).split())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def format_names(names: Any) -> str:
    """Return the first ``_MAX_ITEMS`` names, quoted and truncated for a message."""
    return _format_items(names, lambda name: repr(str(name)[:_MAX_NAME_LENGTH]))


def format_text_table(summary: SummaryFields) -> str:
    """Return one line for each field, with the values aligned."""
    rows = list(_iter_rows(summary, ""))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}".rstrip() for name, value in rows)


def format_html_table(title: str, summary: SummaryFields) -> str:
    """Return an HTML table with one row for each field, and all text escaped."""
    rows = "".join(
        f'<tr><th style="white-space: pre; text-align: left">{html.escape(name)}</th>'
        f"<td>{html.escape(value)}</td></tr>"
        for name, value in _iter_rows(summary, "")
    )
    return f"<table><caption><b>{html.escape(title)}</b></caption>{rows}</table>"


def _iter_rows(summary: SummaryFields, indent: str) -> Iterator[tuple[str, str]]:
    for key, value in summary.items():
        name = indent + sanitize_line(key).replace("_", " ")
        if isinstance(value, SummaryTable):
            yield name, "" if value else "none"
            yield from _iter_table_rows(value, indent + "  ")
        elif isinstance(value, dict):
            yield name, ""
            yield from _iter_rows(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for index, item in enumerate(value):
                yield "" if index else name, ", ".join(_format_field(*pair) for pair in item.items())
        elif value is not None:
            yield name, _format_value(value)


def _iter_table_rows(table: SummaryTable, indent: str) -> Iterator[tuple[str, str]]:
    if not table:
        return
    cells = [list(map(sanitize_line, next(iter(table.values()))))]
    cells += [[_format_cell(value) for value in row.values()] for row in table.values()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, row in zip([table.index_label, *table], cells, strict=True):
        yield indent + sanitize_line(name), "  ".join(map(str.rjust, row, widths, strict=True))


def _format_field(field: str, value: Any) -> str:
    """Return "field value", without repeating a field name that starts the value, as in "signature 3"."""
    return f"{field} {_format_value(value).removeprefix(f'{field} ')}"


def _format_items(items: Any, format_item: Callable[[Any], str]) -> str:
    text = ", ".join(map(format_item, items[:_MAX_ITEMS])) or "none"
    return text if len(items) <= _MAX_ITEMS else f"{text} and {len(items) - _MAX_ITEMS:,} more"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
    return "-" if value is None else _format_value(value)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return _format_items(value, _format_value)
    if isinstance(value, float):
        # Four digits would round a fraction up to 1, or truncate a map coordinate.
        needs_precision = 0.9999 < value < 1 or 1e4 <= abs(value) < 1e9
        return f"{value:.9g}" if needs_precision else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else sanitize_line(value)
