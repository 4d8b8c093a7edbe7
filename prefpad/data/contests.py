"""A prompt's replies, and which beats which: by a pair's own columns, by a winner column, or by scores or ranks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, product
from typing import NamedTuple

from prefpad.data.boundary import through_last_question
from prefpad.data.layout import DataLayout, Values
from prefpad.data.messages import text_or_messages, turn
from prefpad.data.prompts import whole_conversation
from prefpad.data.records import (
    FINISH_REASON,
    FINISH_REASONS,
    VOTES,
    MalformedError,
    Text,
    UnusableError,
    Wanted,
    is_finished,
)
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
from prefpad.data.votes import TIE, Votes

MISSING_REPLY = "missing reply"

_NO_SCORE = "reply without a score"
_TIES = re.compile("tie.*|both(bad|good)?|neither|draw|equal|same|none")
_TIED = Votes(0, 0, 1)
_MOST_WEIGHT = 3e38  # that fp32 holds
_COMPARISON = re.compile(r"\[*(\w+) ?(>+|<+|=) ?(\w+)\]*")
_TEXT_KEYS = ("response", "text", "content", "answer", "completion", "output", "messages")
_SCORE_KEYS = ("score", "overall_score", "reward", "rating", "pm_score")


class Reply(NamedTuple):
    text: Text | None
    score: float | None = None
    standing: float | None = None  # higher is better: the score, or minus the rank
    flaw: str | None = None  # why it is compared with no other


class Match(NamedTuple):
    """Two replies by their indices, with the votes for the better one, for the worse, and for neither."""

    better: int
    worse: int
    votes: Votes = Votes()


class Contest(NamedTuple):
    """All the replies to a prompt. An outcome compares two of them, or is the reason why two cannot be compared."""

    replies: list[Reply]
    outcomes: list[Match | str]


def contest_of(rows: list[Values], layout: DataLayout) -> Contest:
    """There is one row, except where each reply has its own."""
    values = rows[0]
    if layout.form == "pair":
        return _given_pairs(values, layout)
    replies = [_reply(*cells) for cells in _reply_cells(rows, layout)]
    indices = range(len(replies))
    if layout.has_votes and (votes := _votes(values, layout, [f"votes_{label}" for label in layout.labels])):
        *counts, tied = votes
        found = [_by_votes(i, j, Votes(counts[i], counts[j], tied), layout) for i, j in combinations(indices, 2)]
        return Contest(replies, found)
    if layout.form == "side by side" and (layout.has("winner") or layout.has_votes):
        winner = _winner(layout.cell(values, "winner"), layout)
        if winner != TIE:
            best = layout.labels.index(winner)
            return Contest(replies, [Match(best, other) for other in indices if other != best])
        if not layout.reading.soft_labels:
            return Contest(replies, [TIE])
        return Contest(replies, [Match(*pair, _TIED) for pair in combinations(indices, 2)])
    if layout.form == "trials":
        replies = [_as_trial(reply, row, values, layout) for reply, row in zip(replies, rows, strict=True)]
    elif layout.form != "row a reply":
        replies = _with_lists(replies, values, layout)
    listed = _one_each(Cell(FINISH_REASONS, values.get(FINISH_REASONS)), replies) if layout.form == "list" else []
    for index, reason in enumerate([cell.value for cell in listed] or own_finish_reasons(rows, layout)):
        if not is_finished(reason, values):
            replies[index] = replies[index]._replace(flaw="unfinished reply")
    return _round_robin(replies, layout)


def own_finish_reasons(rows: list[Values], layout: DataLayout) -> list[str | None]:
    """Those that stand beside the text of each reply, in its object or in its row."""
    holders = rows if layout.form == "row a reply" else []
    if layout.form == "list":
        holders = [item.value if isinstance(item.value, dict) else {} for item in _items(rows[0], layout)]
    reasons = (holder.get(FINISH_REASON) for holder in holders)
    return [reason if isinstance(reason, str) else None for reason in reasons]


def _given_pairs(values: Values, layout: DataLayout) -> Contest:
    chosen, rejected = _sides(values, layout)
    replies = chosen + rejected
    votes = Votes()
    if layout.has_votes and (counts := _votes(values, layout, VOTES[:2])):
        votes = Votes(*counts)
    elif layout.reading.soft_labels and chosen[0].score is not None and chosen[0].score == rejected[0].score:
        votes = _TIED
    if votes.share == 0.5 and not layout.reading.soft_labels:
        return Contest(replies, [TIE])
    pairs = product(range(len(chosen)), range(len(chosen), len(replies)))
    return Contest(replies, [Match(better, worse, votes) for better, worse in pairs])


def _votes(values: Values, layout: DataLayout, roles: Sequence[str]) -> list[float] | None:
    """The votes for each reply, and then those for a tie. None if the row has none."""
    counted = [_amount(layout.cell(values, role)) for role in (*roles, VOTES[2])]
    if any(counted):
        return [count or 0 for count in counted]
    cell = layout.cell(values, "probability")
    if cell is None or (probability := number(cell)) is None:
        return None
    if not 0 <= probability <= 1 or len(roles) > 2:
        raise MalformedError(
            f'"{cell.column}" is {probability:g}; expected the probability, from 0 to 1, that the first of two '
            "replies is the better one."
        )
    return [probability, round(1 - probability, 15), 0]


def _amount(cell: Cell | None) -> float | None:
    value = number(cell) if cell else None
    if cell and value is not None and value < 0:
        raise MalformedError(f'"{cell.column}" is {value:g}; expected 0 or more. Mend or remove the row.')
    return value


def _by_votes(first: int, second: int, votes: Votes, layout: DataLayout) -> Match | str:
    if votes.first == votes.second and not (layout.reading.soft_labels and any(votes)):
        return TIE
    return Match(first, second, votes) if votes.first >= votes.second else Match(second, first, votes.swapped())


def row_weight(values: Values, layout: DataLayout) -> float:
    weight = _amount(layout.cell(values, "weight"))
    if weight is None or weight > _MOST_WEIGHT:
        found = "missing or not a number" if weight is None else f"{weight:g}"
        raise MalformedError(f'"{layout.roles["weight"][0]}" is {found}; expected a finite weight, such as 1.')
    return weight


def _as_trial(reply: Reply, row: Values, first: Values, layout: DataLayout) -> Reply:
    """With its own row's system message. The trials of a task share the tools and images of the first."""
    if any(layout.cell(row, role) != layout.cell(first, role) for role in ("tools", "chat_template_kwargs", "images")):
        return reply._replace(flaw="trial with other tools, images or settings than its task's first")
    return reply._replace(text=whole_conversation(row, layout, reply.text)) if isinstance(reply.text, list) else reply


def all_replies(rows: list[Values], layout: DataLayout) -> list[Text]:
    """The replies in one prompt's rows, whatever these say of them."""
    if layout.form == "pair":
        sides = [reply.text for pair in product(*_sides(rows[0], layout)) for reply in pair]
        texts = [text for index, text in enumerate(sides) if index < 2 or text not in sides[:index]]
    else:
        cells = [text for text, _, _ in _reply_cells(rows, layout)]
        if layout.labels and layout.form not in ("list", "supervised"):  # a row may fill only some of the columns
            cells = [cell for cell in cells if cell and not is_blank(cell.value)]
        texts = list(map(_text, cells))
    if None in texts or (layout.wanted is Wanted.REPLIES and not texts):
        raise UnusableError(MISSING_REPLY)
    return [text for text in texts if text is not None]


def listed_replies(values: Values, layout: DataLayout) -> list[Text | None]:
    """The items of a list of replies, with None for one that is null."""
    return [_text(_inner(item)) for item in _items(values, layout)]


def own_scores(rows: list[Values], layout: DataLayout) -> list[float | None]:
    """A number for each reply, of which the higher is the better. Empty if the rows have none that can be read."""
    try:
        if layout.form == "pair":
            replies = [reply for side in _sides(rows[0], layout) for reply in side]
        else:
            replies = [_reply(*cells) for cells in _reply_cells(rows, layout)]
            replies = replies if rows[1:] else _with_lists(replies, rows[0], layout)
    except MalformedError:  # which matters only if no grader is named
        return []
    scores = [reply.standing for reply in replies if layout.form != "side by side" or not is_blank(reply.text)]
    return scores if any(score is not None for score in scores) else []


def row_scores(values: Values, layout: DataLayout) -> list[float]:
    """The scores in one row of scored replies. Empty if it has none that can be read."""
    if layout.form in ("list", "side by side", "row a reply"):
        with suppress(UnusableError, MalformedError):
            return [reply.score for reply in contest_of([values], layout).replies if reply.score is not None]
    return []


def _reply_cells(rows: list[Values], layout: DataLayout) -> list[tuple[Cell | None, ...]]:
    """The text, the score and the rank of each reply."""
    if layout.form == "list":
        items = _items(rows[0], layout)
        return [(_inner(item), _field(item, _SCORE_KEYS), _field(item, ("rank",))) for item in items]
    if layout.labels and layout.form not in ("row a reply", "trials", "supervised"):
        kinds = ("response", "score", "rank")
        return [tuple(layout.cell(rows[0], f"{kind}_{label}") for kind in kinds) for label in layout.labels]
    roles = (layout.reply_role or "response", "scores", "ranks")
    return [tuple(layout.cell(row, role) for role in roles) for row in rows] if layout.form else []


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


def _sides(values: Values, layout: DataLayout) -> tuple[list[Reply], list[Reply]]:
    """The chosen and the rejected reply. In benchmarks, each side may be a list of texts."""
    first = layout.cell(values, layout.reply_role)
    second = layout.cell(values, "rejected")
    other_images = layout.cell(values, "rejected_images")
    if other_images and not is_blank(other_images.value) and (second is None or is_blank(second.value)):
        second = first  # the same reply is rejected when it is given for those images
    sides = first and first.value, second and second.value
    if any(isinstance(side, list) and side and not isinstance(side[0], dict) for side in sides):
        texts = [side if isinstance(side, list) and side else [side or None] for side in sides]
        if all(isinstance(text, str) or is_missing(text) for side in texts for text in side):
            _check_count(sum(map(len, texts)))
            return list(map(_answer, texts[0])), list(map(_answer, texts[1]))
    chosen = _reply(first, layout.cell(values, "score_chosen"), None)
    rejected = _reply(second, layout.cell(values, "score_rejected"), None)
    if layout.reply_role == "messages" and isinstance(chosen.text, list) and rejected.text is not None:
        # The conversation ends with the chosen reply, and the rejected one is an alternative to all of that.
        asked = through_last_question(chosen.text)
        other = [turn("assistant", rejected.text)] if isinstance(rejected.text, str) else rejected.text
        if not other or other[0]["role"] == "assistant":
            rejected = rejected._replace(text=chosen.text[:asked] + other)
    return [chosen], [rejected]


def _answer(text: object) -> Reply:
    return Reply([turn("assistant", text)] if isinstance(text, str) else None)


def _winner(cell: Cell | None, layout: DataLayout) -> str:
    if cell is None or is_blank(cell.meaning):
        raise UnusableError("no winner given")
    labels = {squash(f"{word} {label}"): label for word in ("", "model", "response") for label in layout.labels}
    # A column's own name wins, since `columns` may have given it another number.
    labels |= {squash(name): label for label in layout.labels for name in layout.roles[f"response_{label}"]}
    said = str(cell.meaning).strip().removesuffix(".0")
    if (both := _COMPARISON.fullmatch(said)) and {labels.get(squash(x)) for x in both.group(1, 3)} == {*layout.labels}:
        said = {">": both[1], "<": both[3], "=": TIE}[both[2][0]]
    if said[0] not in "-." and squash(said) in labels:
        return labels[squash(said)]
    if _TIES.fullmatch(squash(said)):
        return TIE
    hint = "Write one of those in each row"
    if said.isdigit():
        up = range(len(layout.labels) + 1)
        hint = 'If a number stands for a tie, write "tie" in its place. Then say what the others mean, with `columns`: '
        hint += "; ".join(_numbering(layout, numbers) for numbers in (up[:-1], up[1:], up[-2::-1]))
    elif re.fullmatch(r"0?\.\d+", said):
        hint += f", or if it is the probability that the first wins, set `columns` to probability={cell.column}"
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


def _field(item: Cell, keys: tuple[str, ...]) -> Cell | None:
    held = item.value if isinstance(item.value, dict) else {}
    return next((Cell(f"{item.column}.{key}", held[key]) for key in keys if held.get(key) is not None), None)


def _with_lists(replies: list[Reply], values: Values, layout: DataLayout) -> list[Reply]:
    """Apply the row's lists of scores and ranks. Ranks decide where there are scores too."""
    is_judged = layout.form != "list" or layout.has("scores", "ranks")
    if not is_judged and not isinstance(_items(values, layout)[0].value, dict):
        raise MalformedError(
            f'nothing says which of "{layout.roles["responses"][0]}" is better. Name a list with `columns`: '
            "scores=COLUMN where higher is better, or ranks=COLUMN where lower is. Or have `prefpad rank` score them."
        )
    for role in ("scores", "ranks"):
        if numbers := [number(item) for item in _one_each(layout.cell(values, role), replies)]:
            replies = [
                Reply(reply.text, value, value) if role == "scores" else reply._replace(standing=value and -value)
                for reply, value in zip(replies, numbers, strict=True)
            ]
    return replies


def _one_each(cell: Cell | None, replies: list[Reply]) -> list[Cell]:
    if cell is None or not (items := structure(cell, list)):
        return []
    if len(items) != len(replies):
        raise MalformedError(f'"{cell.column}" has {len(items)} values for {len(replies)} replies. Give one each.')
    return [Cell(f"{cell.column}[{index}]", item) for index, item in enumerate(items)]


def _check_count(replies: int) -> None:
    if replies > MAX_REPLIES:
        raise MalformedError(f"the prompt has more than the limit of {MAX_REPLIES} replies. Keep fewer.")


def _round_robin(replies: list[Reply], layout: DataLayout) -> Contest:
    _check_count(len(replies))
    if len(replies) < 2:
        return Contest(replies, ["only one reply"])
    replies = [each._replace(flaw=_NO_SCORE) if each.standing is None and not each.flaw else each for each in replies]
    found: list[Match | str] = []
    for (i, first), (j, second) in combinations(enumerate(replies), 2):
        if first.text is None or second.text is None:
            found.append(MISSING_REPLY)
        elif first.flaw or second.flaw or first.standing is None or second.standing is None:
            found.append(first.flaw or second.flaw or _NO_SCORE)
        elif first.standing == second.standing:
            found.append(_by_votes(i, j, _TIED, layout))
        else:
            found.append(Match(i, j) if first.standing > second.standing else Match(j, i))
    return Contest(replies, found)
