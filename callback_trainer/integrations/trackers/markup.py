"""Texts and tables for trackers that render Markdown or HTML, written so that they stay text."""

import html
from collections.abc import Sequence

from ...metrics.media import Table, Text


def text_as_html(text: Text) -> str:
    """Markdown leaves a block of HTML alone."""
    return f"<pre>{html.escape(text.text)}</pre>"


def table_as_html(table: Table) -> str:
    rows = [_row("th", table.columns), *(_row("td", row) for row in table.rows)]
    return f"<table>{''.join(rows)}</table>"


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = (html.escape("" if cell is None else str(cell)).replace("\n", "<br>") for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"
