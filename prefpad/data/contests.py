"""Which reply beats which: by a pair's own columns, by a winner column, or by scores or ranks."""

import re
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from prefpad.data.boundary import through_last_question
from prefpad.data.layout import DataLayout, Values
from prefpad.data.messages import text_or_messages, turn
from prefpad.data.records import MalformedError, Text, UnusableError, Wanted
from prefpad.data.values import (
    MAX_REPLIES,
    Cell,
    is_blank,
    is_missing,
    label_of,
    number,
    quoted,
    squash,
    structure,
    verdict,
)

MISSING_REPLY = "missing reply"
TIE = "tie"

_TIES = re.compile("tie.*|both(bad|good)?|neither|draw|equal|same|none")
_COMPARISON = re.compile(r"\[*(\w+) ?(>+|<+|=) ?(\w+)\]*")
_TEXT_KEYS = ("response", "text", "content", "answer", "completion", "output", "messages")
_SCORE_KEYS = ("score", "overall_score", "reward", "rating", "pm_score")


class Reply(NamedTuple):
    text: Text | None
    score: float | None = None
    standing: float | None = None  # higher is better: the score, minus the rank, or 1 for the winner


Contest = tuple[Reply, Reply] | str  # the better and the worse reply, or the reason why two replies make no pair


def contests(rows: list[Values], layout: DataLayout) -> Iterator[Contest]:
    """The comparisons that one prompt's rows hold. There is one row, except where each reply has its own."""
    values, form = rows[0], layout.form
    if form == "pair":
        yield from _labelled(values, layout)
    elif form == "side by side":
        yield from _side_by_side(values, layout)
    elif form == "list":
        yield from _round_robin(_listed(values, layout))
    else:
        yield from _round_robin(
            [_reply(*(layout.cell(row, r) for r in ("response", "scores", "ranks"))) for row in rows]
        )


def all_replies(rows: list[Values], layout: DataLayout) -> list[Text]:
    """The replies in one prompt's rows, whatever these say of them."""
    values = rows[0]
    if layout.form == "list":
        texts = [_text(_inner(item)) for item in _items(values, layout)]
    elif layout.form == "pair":
        sides = [reply.text for pair in _labelled(values, layout) for reply in pair]
        texts = [text for index, text in enumerate(sides) if index < 2 or text not in sides[:index]]
    elif layout.labels:
        cells = [layout.cell(values, f"response_{label}") for label in layout.labels]
        texts = [_text(cell) for cell in cells if cell and not is_blank(cell.value)]
    elif layout.form:
        texts = [_text(layout.cell(row, layout.reply_role or "response")) for row in rows]
    else:
        texts = []
    if None in texts or (layout.wanted is Wanted.REPLIES and not texts):
        raise UnusableError(MISSING_REPLY)
    return [text for text in texts if text is not None]


def row_label(values: Values, layout: DataLayout) -> bool:
    """The label of an unpaired row."""
    cell = layout.cell(values, "winner")
    found = None if cell is None else label_of(cell)
    if found is None:
        raise UnusableError("no label given")
    return found


def _text(cell: Cell | None) -> Text | None:
    return None if cell is None or is_missing(cell.value) else text_or_messages(cell)


def _reply(text: Cell | None, score_cell: Cell | None, rank_cell: Cell | None) -> Reply:
    said = verdict(score_cell) if score_cell else None  # so that labels can pair rows
    score = float(said) if said is not None else number(score_cell) if score_cell else None
    rank = number(rank_cell) if rank_cell else None
    return Reply(_text(text), score, score if rank is None else -rank)


def _labelled(values: Values, layout: DataLayout) -> Iterator[tuple[Reply, Reply]]:
    """One pair, or, where the sides are lists of texts as in benchmarks, each chosen reply against each rejected."""
    role = layout.reply_role
    first, second = layout.cell(values, role), layout.cell(values, "rejected")
    other_images = layout.cell(values, "rejected_images")
    if other_images and not is_blank(other_images.value) and (second is None or is_blank(second.value)):
        second = first  # the same reply is rejected when it is given for those images
    sides = first and first.value, second and second.value
    if any(isinstance(side, list) and side and not isinstance(side[0], dict) for side in sides):
        texts = [side if isinstance(side, list) and side else [side or None] for side in sides]
        if all(isinstance(text, str) or is_missing(text) for side in texts for text in side):
            _check_count(sum(map(len, texts)))
            yield from ((_answer(better), _answer(worse)) for better, worse in product(*texts))
            return
    yield _labelled_pair(first, second, role, values, layout)


def _answer(text: object) -> Reply:
    return Reply([turn("assistant", text)] if isinstance(text, str) else None)


def _labelled_pair(
    first: Cell | None, second: Cell | None, role: str, values: Values, layout: DataLayout
) -> tuple[Reply, Reply]:
    chosen = _reply(first, layout.cell(values, "score_chosen"), None)
    rejected = _reply(second, layout.cell(values, "score_rejected"), None)
    if role == "messages" and isinstance(chosen.text, list) and rejected.text is not None:
        # The conversation ends with the chosen reply, and the rejected one is an alternative to all of that.
        asked = through_last_question(chosen.text)
        other = [turn("assistant", rejected.text)] if isinstance(rejected.text, str) else rejected.text
        if not other or other[0]["role"] == "assistant":
            rejected = rejected._replace(text=chosen.text[:asked] + other)
    return chosen, rejected


def _side_by_side(values: Values, layout: DataLayout) -> Iterator[Contest]:
    replies = {
        label: _reply(*(layout.cell(values, f"{kind}_{label}") for kind in ("response", "score", "rank")))
        for label in layout.labels
    }
    if not layout.has("winner"):
        yield from _round_robin(_with_lists(list(replies.values()), values, layout))
        return
    cell = layout.cell(values, "winner")
    if cell is None or is_blank(cell.meaning):
        raise UnusableError("no winner given")
    best = replies.pop(_winner(cell, layout))
    yield from ((best, other) for other in replies.values())


def _winner(cell: Cell, layout: DataLayout) -> str:
    labels = {squash(f"{word} {label}"): label for word in ("", "model", "response") for label in layout.labels}
    # A column's own name wins, since `columns` may have given it another number.
    labels |= {squash(name): label for label in layout.labels for name in layout.roles[f"response_{label}"]}
    said = str(cell.meaning).strip().removesuffix(".0")
    if (both := _COMPARISON.fullmatch(said)) and {labels.get(squash(x)) for x in both.group(1, 3)} == {*layout.labels}:
        said = {">": both[1], "<": both[3], "=": TIE}[both[2][0]]
    if said[0] not in "-." and squash(said) in labels:
        return labels[squash(said)]
    if _TIES.fullmatch(squash(said)):
        raise UnusableError(TIE)
    hint = "Write one of those in each row"
    if said.isdigit():
        up = range(len(layout.labels) + 1)
        hint = 'If a number stands for a tie, write "tie" in its place. Then say what the others mean, with `columns`: '
        hint += "; ".join(_numbering(layout, numbers) for numbers in (up[:-1], up[1:], up[-2::-1]))
    elif said.startswith("-"):
        hint += ", since a signed number does not tell which way it points"
    raise MalformedError(
        f'"{cell.column}" is {said[:40]!r}, which does not say which reply won; expected {quoted(layout.labels)} or '
        f'"tie". {hint}.'
    )


def _numbering(layout: DataLayout, numbers: range) -> str:
    """The `columns` that give the replies these numbers, with their scores and ranks."""
    roles = product(("response", "score", "rank"), zip(numbers, layout.labels, strict=True))
    named = (f"{kind}_{n}={column}" for kind, (n, x) in roles for column in layout.roles.get(f"{kind}_{x}", [])[:1])
    return f"{','.join(named)} if {numbers[0]} is the first reply and {numbers[1]} the second"


def _items(values: Values, layout: DataLayout) -> list[Cell]:
    cell = layout.cell(values, "responses")
    items = structure(cell, list) if cell else None
    if cell is None or not items:
        raise UnusableError(MISSING_REPLY)
    _check_count(len(items))
    return [Cell(f"{cell.column}[{index}]", item) for index, item in enumerate(items)]


def _inner(item: Cell) -> Cell | None:
    return _field(item, _TEXT_KEYS) if isinstance(item.value, dict) else item


def _listed(values: Values, layout: DataLayout) -> list[Reply]:
    items = _items(values, layout)
    replies = [_reply(_inner(item), _field(item, _SCORE_KEYS), _field(item, ("rank",))) for item in items]
    if not layout.has("scores", "ranks") and not isinstance(items[0].value, dict):
        column = items[0].column.removesuffix("[0]")
        raise MalformedError(
            f'nothing says which of "{column}" is better. Name a list with `columns`: scores=COLUMN where higher is '
            "better, or ranks=COLUMN where lower is. Or have `prefpad rank` score them."
        )
    return _with_lists(replies, values, layout)


def _field(item: Cell, keys: tuple[str, ...]) -> Cell | None:
    held = item.value if isinstance(item.value, dict) else {}
    return next((Cell(f"{item.column}.{key}", held[key]) for key in keys if held.get(key) is not None), None)


def _with_lists(replies: list[Reply], values: Values, layout: DataLayout) -> list[Reply]:
    """Apply the row's lists of scores and of ranks. Ranks decide where there are both."""
    for role in ("scores", "ranks"):
        cell = layout.cell(values, role)
        if cell is None or not (items := structure(cell, list)):
            continue
        if len(items) != len(replies):
            raise MalformedError(f'"{cell.column}" has {len(items)} values for {len(replies)} replies. Give one each.')
        numbers = [number(Cell(f"{cell.column}[{index}]", item)) for index, item in enumerate(items)]
        replies = [
            Reply(reply.text, value, value) if role == "scores" else reply._replace(standing=value and -value)
            for reply, value in zip(replies, numbers, strict=True)
        ]
    return replies


def _check_count(replies: int) -> None:
    if replies > MAX_REPLIES:
        raise MalformedError(f"the prompt has more than the limit of {MAX_REPLIES} replies. Keep fewer.")


def _round_robin(replies: list[Reply]) -> Iterator[Contest]:
    _check_count(len(replies))
    if len(replies) < 2:
        yield "only one reply"
    for first, second in combinations(replies, 2):
        if first.text is None or second.text is None:
            yield MISSING_REPLY
        elif first.standing is None or second.standing is None:
            yield "reply without a score"
        elif first.standing == second.standing:
            yield TIE
        else:
            yield (first, second) if first.standing > second.standing else (second, first)
