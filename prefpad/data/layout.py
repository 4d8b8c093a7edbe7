"""Which column plays which role.

Each role has a few known names, and a layout is whatever roles a source's columns fill. So Orca, Alpaca, ShareGPT and
the rest need no code of their own, and neither do their crosses. Names match whatever their case and punctuation.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from prefpad.data.records import TRIALS_OF, VOTES, DataKind, MalformedError, Reading, UnusableError, Wanted
from prefpad.data.values import Cell, SheetCell, is_blank, is_missing, parse, quoted, squash
from prefpad.errors import PrefPadError

ColumnMapping = Mapping[str, str | None] | str | None
Values = Mapping[str, Any]

NUMBERS = ("score_chosen", "score_rejected", "margin", "ref_chosen_logps", "ref_rejected_logps")

# A role's own name comes first, then these, in order of precedence.
_ALIASES = {
    "prompt": "",
    "messages": "conversations conversation",
    "question": "instruction query problem",
    "input": "",
    "context": "contexts passage passages document documents article instructions input_text user_input "
    "conversation_history chat_history ctxs retrieved_contexts",
    "system": "system_prompt system_message system_instruction sys_prompt",
    "history": "",
    "chosen": "chosen_response response_chosen chosen_messages chosen_text text_chosen chosen_answer chosen_completion "
    "preferred_output preferred_response response_j",
    "rejected": "rejected_response response_rejected rejected_messages rejected_text text_rejected rejected_answer "
    "rejected_completion non_preferred_output non_preferred_response dispreferred_response response_k",
    "response": "completion output answer",
    "winner": "preference preferred better_response_id choice label kto_tag desirable is_desirable thumbs_up",
    "responses": "completions answers generations candidates outputs replies",
    "scores": "score ratings rating rewards reward",
    "ranks": "rank",
    "tools": "",
    "chat_template_kwargs": "",
    "score_chosen": "chosen_score chosen_rating rating_chosen chosen_reward",
    "score_rejected": "rejected_score rejected_rating rating_rejected rejected_reward",
    "margin": "",
    "ref_chosen_logps": "",
    "ref_rejected_logps": "",
    "votes_chosen": "chosen_votes",
    "votes_rejected": "rejected_votes",
    "votes_tied": "votes_tie tie_votes tied_votes",
    "probability": "prob soft_label preference_probability probability_a prob_a p_a probability_chosen prob_chosen "
    "p_chosen chosen_probability",
    TRIALS_OF: "",
    "images": "image img image_path image_paths img_path image_file image_url image_urls img_url",
    "rejected_images": "rejected_image",
    "videos": "video video_path video_url",
    "audios": "audio audio_path audio_url",
}
_SYNONYMS = {"completion": "response", "label": "winner", "task": TRIALS_OF}  # in `columns`
PROMPT_ROLES = ("system", "history", "prompt", "messages", "question", "input")
_REPLY_ROLES = {
    "pair": ("chosen", "response", "messages"),
    "labelled": ("response", "messages"),
    "trials": ("messages",),
    "supervised": ("text", "chosen", "response", "messages"),
}
_NUMBER_ROLES = ("score", "rank", "winner", "votes", "probability", "weight", *NUMBERS)
QUESTION_ROLES = ("prompt", "messages", "question")
_LABEL = r"([a-h]|\d{1,3})"
_LABELLED_ROLE = re.compile(rf"(response|score|rank|votes)_{_LABEL}")
_LABELLED_NAMES = {
    "response": re.compile(rf"(?:response|answer|completion|output|reply|conversation|summary){_LABEL}"),
    "score": re.compile(rf"(?:score|rating|reward){_LABEL}"),
    "rank": re.compile(rf"rank{_LABEL}"),
    "votes": re.compile(rf"votes(?:for)?{_LABEL}"),
}


_KNOWN = {
    squash(name): (role, order)
    for role, aliases in _ALIASES.items()
    for order, name in enumerate([role, *aliases.split()])
}


@dataclass(frozen=True)
class DataLayout:
    """The columns for each role. Where a role has several, a row uses the first that it fills."""

    roles: dict[str, list[str]]
    unused: list[str]
    labels: list[str]  # of side-by-side replies: ["a", "b"] for response_a and response_b
    name: str = ""  # of a known data set
    derived: dict[str, Callable[[Values], Any]] = field(default_factory=dict)  # by role, in place of its column's value
    reshaped: frozenset[str] = frozenset()  # columns that go into the pair whole, but not as they are written
    given: frozenset[str] = frozenset()  # the roles that the user has set
    wanted: Wanted = Wanted.EXAMPLES
    reading: Reading = field(default_factory=Reading)
    top_score: float | None = None  # for SFT: the highest in the first rows, which shows the scale

    def cell(self, values: Values, role: str) -> Cell | None:
        blank = None
        for column in self.roles.get(role, ()):
            value = self.derived[role](values) if role in self.derived else lookup(values, column)
            if isinstance(value, SheetCell) and value.fault and not role.startswith(_NUMBER_ROLES):
                raise UnusableError(f'{value.fault} in "{column}"')
            if not is_blank(value):
                return Cell(column, value)
            if blank is None and not is_missing(value):
                blank = Cell(column, value)
        return blank

    def has(self, *roles: str) -> bool:
        return not self.roles.keys().isdisjoint(roles)

    @cached_property
    def prompt_columns(self) -> list[str]:
        return [column for role in PROMPT_ROLES for column in self.roles.get(role, ())]

    @cached_property
    def reply_roles(self) -> list[str]:
        """Each role that may hold replies, whether or not `form` reads it."""
        roles = (role for role in self.roles if role.startswith(("chosen", "rejected", "response")))
        return [role for role in roles if role != "rejected_images"]

    @cached_property
    def used(self) -> frozenset[str]:
        """The columns that go into an example. What `sample` and `rank` do not read, they pass on."""
        roles = [*PROMPT_ROLES, "tools", "chat_template_kwargs", "images", "videos", "audios"]
        if self.wanted is not Wanted.PROMPTS:
            roles += self.roles.keys() - {"context", TRIALS_OF} if self.wanted is Wanted.EXAMPLES else ["responses"]
        return frozenset(column for role in roles for column in self.roles.get(role, ()))

    @cached_property
    def reply_role(self) -> str:
        """The role of a pair's chosen reply, or of a row's only one. Empty for the other forms."""
        return next(filter(self.has, _REPLY_ROLES.get(self.form or "", ())), "")

    @cached_property
    def read_roles(self) -> list[str]:
        """The roles from which `form` takes the replies."""
        if self.form == "pair":
            return [self.reply_role, "rejected" if self.has("rejected") else "rejected_images"]
        if self.form == "side by side":
            return [f"response_{label}" for label in self.labels]
        return ["responses" if self.form == "list" else self.reply_role or "response"]

    @cached_property
    def form(self) -> str | None:
        """How the replies are given, or None if they are not."""
        unjudged = self.wanted is not Wanted.EXAMPLES
        if self.wanted is Wanted.REPLIES and self.has("responses") and self.prompt_columns:
            return "list"
        if self.has("rejected", "rejected_images") and self.has("chosen", "response", "messages"):
            return "pair"
        judged = self.has(
            "winner", "scores", "ranks", *(f"{kind}_{x}" for kind in ("score", "rank") for x in self.labels)
        )
        if len(self.labels) > 1 and (judged or unjudged or self.has_votes):
            return "side by side"
        if self.has("responses"):
            return "list"
        if self.has("response") and self.has("scores", "ranks") and self.prompt_columns:
            return "row a reply"
        if self.has_label:
            return "labelled"
        if unjudged:
            return None
        if self.reading.kind is DataKind.SUPERVISED:
            return "supervised" if self.has(*_REPLY_ROLES["supervised"]) else None
        return "trials" if self.has("messages") and self.has("scores", "ranks") else None

    @cached_property
    def vote_roles(self) -> list[str]:
        return [role for role in self.roles if role.startswith(("votes", "probability"))]

    @cached_property
    def has_votes(self) -> bool:
        """Whether a column counts the votes for each reply, or gives the probability that the first is better."""
        sides = (
            [f"votes_{label}" for label in self.labels] if self.labels[1:] and not self.has("rejected") else VOTES[:2]
        )
        return self.has("probability") or all(map(self.has, sides))

    @cached_property
    def has_rewards(self) -> bool:
        """Whether each row is an agent's trial, with a reward that may serve as its label."""
        judges = [name for role in ("winner", "scores") for name in self.roles.get(role, ())]
        is_alone = self.has("messages") and not self.has("response", "responses", "rejected")
        return is_alone and bool(judges) and squash(judges[0]) in ("reward", "rewards")

    @cached_property
    def takes_whole_conversations(self) -> bool:
        """Whether a reply is all of a conversation from its first answer on, and not only its last answer."""
        if self.form == "labelled":
            return self.reply_role == "messages" and (self.has_rewards or TRIALS_OF in self.given)
        return self.form in ("trials", "supervised") and self.reply_role in ("messages", "text")

    @property
    def has_label(self) -> bool:
        """Whether each row has one reply, and a label that says if it is good."""
        return not self.labels and self.has("winner") and self.has("response", "messages")

    @cached_property
    def kind(self) -> DataKind:
        """This decides the kind of every example that is read as text."""
        if self.wanted is not Wanted.EXAMPLES:
            return DataKind.PAIRS
        if self.form == "labelled" and self.reading.kind is not DataKind.SUPERVISED:
            return DataKind.UNPAIRED
        return self.reading.kind if self.reading.kind in (DataKind.GROUPS, DataKind.SUPERVISED) else DataKind.PAIRS

    @property
    def gives_pairs(self) -> bool:
        return self.form not in (None, "labelled", "supervised")

    @property
    def ignores_label(self) -> bool:
        """Whether the rows have a label, but are paired by the scores beside it."""
        return self.form == "row a reply" and self.has_label

    def describe(self) -> str:
        """For example `instruction + input -> chosen / rejected`."""
        prompt = self.prompt_columns
        if self.wanted is not Wanted.EXAMPLES:
            return " + ".join(prompt) or "implicit prompt"
        if self.form != "pair":
            prompt = [column for column in prompt if column not in self.roles.get(self.reply_role, ())]
        elif self.has("prompt") and self.reply_role != "messages":
            prompt = [column for column in prompt if column not in self.roles.get("messages", ())]
        replies = [self.roles[role][0] for role in self.read_roles]
        text = f"{' + '.join(prompt) or 'implicit prompt'} -> {' / '.join(replies)}"
        judges = [role for role in ("winner", "scores", "ranks") if self.has(role) and self.form != "pair"]
        if self.has_votes:
            text += f" by {', '.join(self.roles[role][0] for role in self.vote_roles)}"
        elif judges and self.form != "supervised":
            text += f" by {self.roles[judges[0]][0]}"
        if self.form == "trials" and self.has(TRIALS_OF):
            text += f", for each {self.roles[TRIALS_OF][0]}"
        return f"{self.name}: {text}" if self.name else text


def parse_columns(columns: ColumnMapping) -> dict[str, str]:
    """`role=column` settings as a dict. An empty column turns the role off, and a `label` those of scores and ranks.

    >>> parse_columns("prompt=question, chosen=good, system=")
    {'prompt': 'question', 'chosen': 'good', 'system': ''}
    """
    if isinstance(columns, str):
        items = [item.partition("=") for item in columns.split(",") if item.strip()]
        columns = {role.strip(): column.strip() for role, equals, column in items if equals}
        if len(columns) < len(items):
            raise PrefPadError("`columns` takes role=column, once for each role, as in prompt=question,chosen=good.")
    if not isinstance(columns, Mapping | None):
        raise PrefPadError('`columns` must be a dict such as {"prompt": "question"}, or the text "prompt=question".')
    columns = {"scores": "", "ranks": "", **columns} if columns and columns.get("label") else columns
    columns = {_SYNONYMS.get(role, role): column for role, column in (columns or {}).items()}
    for role in columns:
        if role not in (*_ALIASES, "split", "text") and not _LABELLED_ROLE.fullmatch(str(role)):
            raise PrefPadError(
                f'`columns` names the unknown role "{role}". Write role=column, where the role is one of '
                f"{', '.join(_ALIASES)}, completion, label, split, task, text, response_a, score_a, votes_a and so on."
            )
    return {role: str(column or "") for role, column in columns.items()}


def lookup(values: Values, column: str) -> Any:
    """A column's value, where `meta.score` reaches into an object, and `output.0` into a list."""
    if column in values or "." not in column:
        return values.get(column)
    value: Any = values
    for key in column.split("."):
        value = parse(value) if isinstance(value, str) else value
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def assign(names: list[str], columns: Mapping[str, str]) -> DataLayout:
    """The roles that `columns` gives, and then those that the other names suggest."""
    roles = {role: named(column, names, "columns") for role, column in columns.items() if column}
    taken = {column for found in roles.values() for column in found}
    guesses = sorted(
        (known[1], name != known[0], index, known[0], name)
        for index, name in enumerate(names)
        if name not in taken and (known := _role_of(name))
    )
    unused = [name for name in names if name not in taken and not _role_of(name)]
    question_is_set = any(columns.get(role) for role in QUESTION_ROLES)
    for *_, role, name in guesses:
        overruled = role in columns or (question_is_set and role in QUESTION_ROLES)
        if not overruled:
            roles.setdefault(role, []).append(name)
        elif columns.get(role) != "":
            unused.append(name)
    if "metadata" in unused:
        for role in ("score_chosen", "score_rejected"):
            if role not in columns:
                roles.setdefault(role, []).append(f"metadata.{role}")
    if "instances" in unused and "question" in roles and "input" not in (*roles, *columns):  # Self-Instruct
        roles["input"] = ["instances.0.input"]
    labels = [match[2] for role in roles if (match := _LABELLED_ROLE.fullmatch(role)) and match[1] == "response"]
    return DataLayout(roles, unused, sorted(labels, key=lambda label: (len(label), label)), given=frozenset(columns))


def _role_of(name: str) -> tuple[str, int] | None:
    name = squash(name)
    for kind, pattern in _LABELLED_NAMES.items():
        if match := pattern.fullmatch(name):
            return f"{kind}_{match[1]}", 0
    return _KNOWN.get(name)


def named(column: str, names: list[str], setting: str) -> list[str]:
    """The columns that a setting means, whatever their case and punctuation."""
    if column in names or column.partition(".")[0] in names:
        return [column]
    if found := [name for name in names if squash(name) == squash(column)]:
        return found
    raise MalformedError(f'`{setting}` names "{column}", but the columns are {quoted(names)}. Use one of those.')
