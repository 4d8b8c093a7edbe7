"""A source's layout: by its columns' names, else by the table of known data sets, else an error with a way on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from prefpad.data.known import KNOWN, Derived, Known
from prefpad.data.layout import QUESTION_ROLES, DataLayout, Values, assign, lookup, named
from prefpad.data.records import NEEDS_PAIRS, TRIALS_OF, VOTES, DataKind, MalformedError, Reading, Wanted
from prefpad.data.values import Cell, quoted, squash

# These are the prompt only where no other column is. Those that may also surround a question come last.
_ASKING = "prompt_text user_prompt question_text user_input user_query user_message input_text"
_SURROUNDING = (
    "context dialogue dialog conversation_history chat_history passage trajectory prompts questions instructions "
    "queries article document"
)
_TASK_IDS = re.compile(r"(task|problem|instance|prompt|question|group|scenario)(id|index|idx)")
_TOKEN_IDS = re.compile(r"(chosen|rejected|completion)(input)?ids|inputids(chosen|rejected)?")


def recognise(
    row: Values, columns: Mapping[str, str], reading: Reading, wanted: Wanted = Wanted.EXAMPLES
) -> DataLayout:
    """The layout of rows like this one. Raises `MalformedError` if they do not hold what is wanted."""
    names = list(row)
    if {"prompt", "replies"} <= row.keys() and (wanted is not Wanted.EXAMPLES or "finish_reasons" in row):
        # A file of samples, whatever replies its rows have kept from their source.
        layout = replace(assign(names, {"responses": "replies", "rejected": "", **columns}), labels=[])
    else:
        layout = layout_of(names, columns)
    outputs = [lookup(row, f"output.{index}") for index in range(3)]
    if not layout.form and "instruction" in row and list(map(type, outputs)) == [str, str, type(None)]:  # LLaMA-Factory
        layout = layout_of(names, {"chosen": "output.0", "rejected": "output.1", **columns})
    layout = replace(layout, wanted=wanted, reading=reading)
    if wanted is Wanted.EXAMPLES:
        layout = _for_reading(layout, names, columns)
    if reading.needs_pairs and layout.kind is DataKind.UNPAIRED:
        label = layout.roles["winner"][0]
        can_pair = layout.has("response") and layout.prompt_columns
        raise MalformedError(
            f'the data is unpaired: each row has one reply, and "{label}" says whether it is good, as for KTO. '
            + NEEDS_PAIRS
            + (f" If adjacent rows share a prompt, set `columns` to scores={label} to pair them." if can_pair else "")
        )
    if layout.form or (wanted is Wanted.PROMPTS and layout.prompt_columns):
        return layout
    if any(_TOKEN_IDS.fullmatch(squash(name)) for name in names):
        raise MalformedError("the rows hold token ids, not text. Give them straight to a prefpad trainer or collator.")
    lacking, example = _lack(layout)
    raise MalformedError(
        f"{lacking}. The columns are {quoted(names) or 'none'}. Name the right ones with `columns`, as in {example}."
    )


def _for_reading(layout: DataLayout, names: list[str], columns: Mapping[str, str]) -> DataLayout:
    """With the roles that only some methods and forms have a use for."""
    reading = layout.reading
    if not layout.form and reading.kind is DataKind.SUPERVISED and (text := _first_like(names, "text")):
        return replace(assign(names, {"text": text, **columns}), reading=reading)
    roles = dict(layout.roles)
    # Votes decide where nothing else does, and otherwise only under soft labels, or as `--merge-votes` writes them.
    unvoted = replace(layout, roles={role: roles[role] for role in roles if role not in layout.vote_roles})
    is_asked = reading.soft_labels or not layout.given.isdisjoint(layout.vote_roles) or all(map(layout.has, VOTES))
    is_read = layout.has_votes and layout.form in ("pair", "side by side") and (is_asked or not unvoted.form)
    if not is_read:
        roles = unvoted.roles
        layout = replace(
            layout, unused=[*layout.unused, *(name for role in layout.vote_roles for name in layout.roles[role])]
        )
    if layout.form == "trials" and TRIALS_OF not in (*columns, *roles) and (task := _first_like(names, _TASK_IDS)):
        roles[TRIALS_OF] = [task]
    if weight := reading.weight_column:
        roles["weight"] = named(weight, names, "weight_column")
    return replace(layout, roles=roles)


def _first_like(names: list[str], pattern: str | re.Pattern[str]) -> str | None:
    return next((name for name in names if re.fullmatch(pattern, squash(name))), None)


def _lack(layout: DataLayout) -> tuple[str, str]:
    """What is missing, and the setting that would supply it."""
    if layout.wanted is Wanted.PROMPTS:
        return "found no prompt", "--columns prompt=COLUMN"
    if layout.wanted is Wanted.REPLIES:
        return "found no list of replies, such as `prefpad sample` makes", "--columns responses=COLUMN"
    if len(layout.labels) > 1:
        return "no column says which reply won", "winner=COLUMN"
    if layout.reading.kind is DataKind.SUPERVISED:
        return "found nothing to train on", "messages=COLUMN, or prompt=COLUMN,completion=COLUMN, or text=COLUMN"
    unpaired = (
        "" if layout.reading.needs_pairs else ", or for unpaired data prompt=COLUMN,completion=COLUMN,label=COLUMN"
    )
    return "found no chosen and rejected replies", f"prompt=COLUMN,chosen=COLUMN,rejected=COLUMN{unpaired}"


def by_label(names: Iterable[str], columns: Mapping[str, str]) -> dict[str, str]:
    """`columns`, so that rows with both a label and a score are read by the label, unless the user named the score.

    The reward of an agent's trial is its label.
    """
    try:
        layout = layout_of(list(names), columns)
    except MalformedError:  # reading the rows reports it, with the place
        return dict(columns)
    if layout.form == "trials" and layout.has_rewards and "scores" not in columns:
        return {"scores": "", "ranks": "", "winner": layout.roles["scores"][0], **columns}
    return {"scores": "", "ranks": "", **columns} if layout.ignores_label else dict(columns)


def header_fit(cells: list[str], columns: Mapping[str, str]) -> int:
    """How well a line of a table fits as its header: 2 if it names replies, 1 if only a prompt, and else 0."""
    try:
        layout = layout_of(cells, columns)
    except MalformedError:
        return 0
    return 2 if layout.form else int(layout.has("input", *QUESTION_ROLES))


def layout_of(names: list[str], columns: Mapping[str, str]) -> DataLayout:
    """The roles that these columns fill, whether or not they hold replies to compare."""
    layout = assign(names, columns)
    present = {squash(name): name for name in reversed(names)}
    for known in KNOWN:
        own = known.columns.split()
        fits = all(squash(name) in present for name in own) and known.spelled in ("", *names)
        # Where further columns or the user's `columns` make the data readable, those are what the user means.
        if fits and (not layout.gives_pairs or assign(own, {}).gives_pairs):
            return _as_known(known, names, present, columns)
    if layout.has("input", *QUESTION_ROLES) or not columns.keys().isdisjoint(QUESTION_ROLES):
        return layout
    resorts = _ASKING.split()
    if not layout.has("history"):
        resorts += _SURROUNDING.split() if layout.form == "pair" else ["text", *_SURROUNDING.split(), "turns"]
    free = [*layout.unused, *layout.roles.get("context", ())]
    spare = [present[name] for name in map(squash, resorts) if present.get(name) in free]
    if not spare:
        return layout
    guessed = replace(assign(names, {**columns, "prompt": spare[0]}), given=layout.given)
    derived = {"prompt": partial(_unless_metadata, spare[0])} if layout.form == "pair" else {}
    return replace(guessed, derived={**derived})


def _unless_metadata(column: str, values: Values) -> object:
    """Beside whole conversations, a guessed column may only describe them. The watch on unused columns names it."""
    value = values.get(column)
    is_prompt = isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, dict) for item in value))
    return value if is_prompt else None


def _as_known(known: Known, names: list[str], present: dict[str, str], columns: Mapping[str, str]) -> DataLayout:
    """`present` holds the columns by their squashed names. The user's `columns` win over the entry's roles."""

    def derive(how: Derived, values: Values) -> object:
        found = [present.get(squash(name), name) for name in (how.column, *how.others.split())]
        return how.value(*(Cell(column, values.get(column)) for column in found))

    overruled = {*columns, *(QUESTION_ROLES if any(map(columns.get, QUESTION_ROLES)) else ())}
    wanted = {role: how if isinstance(how, str) else how.column for role, how in known.roles.items()}
    roles = {role: present[key] for role, name in wanted.items() if (key := squash(name)) in present}
    roles = {role: column for role, column in roles.items() if role not in overruled}
    derived = {role: partial(derive, how) for role in roles if isinstance(how := known.roles[role], Derived)}
    return replace(
        assign(names, {**roles, **columns}),
        name=known.name,
        derived={**derived},
        reshaped=frozenset(roles[role] for role in derived),
        given=frozenset(columns),
    )
