"""Whether a label calls a reply good."""

import unicodedata

from prefpad.data.layout import squash
from prefpad.data.records import MalformedError
from prefpad.data.values import Cell, number

# The last words are what spreadsheets in other languages write for a truth value.
_GOOD = "true t yes y good desirable chosen positive pos up thumbsup like liked wahr vrai verdadero vero verdadeiro"
_BAD = "false f no n bad undesirable rejected negative neg down thumbsdown dislike disliked falsch faux falso"
_WORDS = {**dict.fromkeys(_GOOD.split(), True), **dict.fromkeys(_BAD.split(), False)}
_THUMBS = {"\N{THUMBS UP SIGN}": True, "\N{THUMBS DOWN SIGN}": False}


def verdict(cell: Cell) -> bool | None:
    """Whether a word or an emoji calls a reply good. None for any other value."""
    text = unicodedata.normalize("NFKC", cell.meaning).strip() if isinstance(cell.meaning, str) else ""
    return _WORDS.get(squash(text), _THUMBS.get(text[:1]))


def label_of(cell: Cell) -> bool | None:
    """Whether the reply is desirable, or None for a blank.

    >>> [label_of(Cell("label", value)) for value in (True, 0, "1.0", " FALSE", "thumbs_up", "")]
    [True, False, True, False, True, None]
    """
    if (label := verdict(cell)) is not None:
        return label
    try:
        value = number(cell)
        if value in (None, 0, 1):
            return None if value is None else bool(value)
    except MalformedError:
        pass
    raise MalformedError(
        f'"{cell.column}" is {cell.meaning!r:.40}, which does not say whether the reply is desirable. Write true or 1 '
        "for a desirable reply, and false or 0 for an undesirable one."
    )
