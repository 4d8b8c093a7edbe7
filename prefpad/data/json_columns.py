"""Which columns hold conversations as JSON text, and which hold text that now and then looks like one.

A cell cannot tell: a model that is asked for a list of messages answers with one. So its column decides. Where that
has only one cell to go by, the other replies do. Converting moves cells between columns, so it marks a row as
`PLAIN_TEXT` where its new column might decide otherwise.
"""

from collections.abc import Iterator

from prefpad.data.counts import Notices
from prefpad.data.layout import DataLayout, lookup
from prefpad.data.messages import Verbatim, spells_messages
from prefpad.data.records import Row, TextExample
from prefpad.data.values import is_blank

PLAIN_TEXT = "plain_text"
WHOLE_TEXTS = "whole_texts"  # marks a converted row whose prompt is only what its two texts started with

_QUESTION_ROLES = ("prompt", "question", "input")
_OWN = ("prompt", "chosen", "rejected", "completion")


def text_columns(head: list[Row], layout: DataLayout) -> list[str]:
    """The columns whose cells stay text, going by the first rows."""
    questions = [column for role in _QUESTION_ROLES for column in layout.roles.get(role, ())]
    replies = [column for role in layout.reply_roles for column in layout.roles[role]]
    cells: dict[str, set[str]] = {}
    for column in questions + replies:
        values = (lookup(row.values, column) for row in head)
        if column in layout.roles.get("responses", ()):  # text there spells the list of replies, and is not a reply
            values = (value for value in values if isinstance(value, list))
        # A header that is repeated among the rows says nothing about them.
        cells[column] = {text for value in values for text in _texts(value) if not is_blank(text)} - {column}
    textual = [column for column, texts in cells.items() if not all(map(spells_messages, texts))]
    if any(column in textual for column in replies):
        textual += [column for column in replies if len(cells[column]) == 1 and column not in textual]
    return textual


def keep_text(row: Row, columns: list[str], notices: Notices) -> Row:
    """The row, with its cells in `columns` guarded against being read as messages."""
    if str(row.values.get(PLAIN_TEXT)).lower() == "true":
        return Row(row.values | {name: _guarded(row.values[name]) for name in _OWN if name in row.values}, row.origin)
    for column in columns:
        value = lookup(row.values, column)
        if any(map(spells_messages, _texts(value))):
            notices.once(
                "text that spells messages",
                f'{row.origin}: "{column}" spells a list of messages, and is kept as text, like the cells around it. '
                "To have it read as messages, write the whole column that way.",
            )
            guarded = [_guarded(item) for item in value] if isinstance(value, list) else _guarded(value)
            row = Row({**row.values, column: guarded}, row.origin)
    return row


def stood_joined(example: TextExample) -> bool:
    """Whether the row had no prompt of its own, so that the prompt is what its two texts start with."""
    if str(example.row.get(WHOLE_TEXTS)).lower() == "true":
        return True
    texts = [value for value in example.row.values() if isinstance(value, str)]
    is_cut = isinstance(example.prompt, str) and len(example.replies) == 2 and example.prompt not in texts
    return is_cut and all(f"{example.prompt}{reply}" in texts for reply in example.replies)


def _guarded(value: object) -> object:
    return Verbatim(value) if isinstance(value, str) else value


def _texts(value: object) -> Iterator[str]:
    return (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))
