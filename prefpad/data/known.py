"""Public data sets and formats whose columns do not explain themselves.

An entry names the columns that identify the data, and gives roles to those that `layout` would not recognise. A role
holds a column as it is, or a value that is worked out from the row.
"""

import re
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from prefpad.data.messages import turn
from prefpad.data.records import MalformedError, Text
from prefpad.data.values import Cell, is_blank, is_missing, number, parse, structure

_HELPSTEER_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")
_VICUNA_PROMPT = re.compile(r"(?s)(?:A chat between a curious .*?questions\.\s+)?USER: (.*?)\s*ASSISTANT:\s*")


class Derived(NamedTuple):
    """`value` is called with the cell of `column`, and then those of `others`."""

    column: str
    value: Callable[..., Any]
    others: str = ""


class Known(NamedTuple):
    name: str
    columns: str
    roles: Mapping[str, str | Derived]
    spelled: str = ""  # a column that must be named just so, where other data could have the same columns


def _by_sign(cell: Cell) -> str | None:
    """Below zero, the first reply is better."""
    value = number(cell)
    return None if value is None else "1" if value < 0 else "2" if value > 0 else "tie"


def _strength(cell: Cell) -> float | None:
    return (value := number(cell)) and abs(value)


def _zero_or_one(cell: Cell) -> int | None:
    if (value := number(cell)) not in (None, 0, 1):
        raise MalformedError(f'"{cell.column}" is {value:g}; expected 0 or 1.')
    return None if value is None else int(value)


def _shp_winner(label: Cell) -> str | None:
    return {1: "a", 0: "b", None: None}[_zero_or_one(label)]


def _autoj_winner(label: Cell, first: Cell, second: Cell) -> object:
    return {"0": first.column, "1": second.column, "2": "tie"}.get(str(label.meaning).removesuffix(".0"), label.value)


def _with_steps(prompt: Cell, steps: Cell) -> object:
    """The replies go on from the steps. Converted data that kept their column has them in its prompt already."""
    asked = prompt.value
    begun = steps.value
    adds = isinstance(asked, str) and isinstance(begun, str) and not asked.endswith(begun)
    return f"{asked}\n{begun}" if adds else asked


def _helpsteer_turns(prompt: Cell) -> object:
    if not isinstance(prompt.value, str) or not _HELPSTEER_TURN.search(prompt.value):
        return prompt.value
    first, *rest = _HELPSTEER_TURN.split(prompt.value)
    return [turn("user", first), *map(turn, map(str.lower, rest[::2]), rest[1::2])]


def _as_list(cell: Cell) -> object:
    """A list that is stored as text is parsed, and any other value stays as it is."""
    is_packed = isinstance(cell.value, str) and cell.value.lstrip().startswith("[")
    return parsed if is_packed and isinstance(parsed := parse(cell.value), list) else cell.value


def _rounds(cell: Cell) -> list[Any]:
    return value if isinstance(value := _as_list(cell), list) else [value]


def _arena_question(questions: Cell) -> Text:
    return [turn("user", question) for question in _rounds(questions)[:1] if not is_blank(question)]


def _arena_reply(answers: Cell, questions: Cell) -> Text | None:
    """The vote is on the whole conversation, so the reply is all that follows the first question."""
    said = _rounds(answers)
    asked = _rounds(questions)
    if any(map(is_missing, said)):
        return None
    if len(said) != len(asked):
        raise MalformedError(f'"{answers.column}" has {len(said)} turns for {len(asked)} questions. Give one each.')
    return [each for q, a in zip(asked, said, strict=True) for each in (turn("user", q), turn("assistant", a))][1:]


def _arena_winner(*votes: Cell) -> str | None:
    won = [label for label, cell in zip(("a", "b", "tie"), votes, strict=True) if _zero_or_one(cell)]
    return "tie" if len(won) > 1 else next(iter(won), None)


def _post(info: Cell) -> str | None:
    """In the form of TRL's `tldr` data, so that a model which was tuned on that fits."""
    fields = structure(info, dict) or {}
    labels = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: ", "article": ""}
    if is_blank(fields.get("post")) and is_blank(fields.get("article")):
        return None
    parts = [f"{label}{fields[key]}".replace("\n\n", "\n") for key, label in labels.items() if fields.get(key)]
    return "\n\n".join([*parts, "TL;DR:"])


def _ranks_by_choice(choice: Cell) -> list[int] | None:
    return None if (index := _zero_or_one(choice)) is None else [index, 1 - index]


def _full_text(question: Cell) -> object:
    value = question.value
    fields = parse(value) if isinstance(value, str) and value.startswith("{") else value
    return fields.get("full_text") if isinstance(fields, dict) else value


def _text_of_parts(content: Cell) -> object:
    parts = (structure(content, dict) or {}).get("parts") or []
    if not isinstance(parts, list) or not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
        raise content.unexpected('{"parts": [{"text": ...}]}')
    return "".join(part["text"] for part in parts)


def _without_template(prompt: Cell) -> object:
    """mDPO's questions are stored inside the chat template of the model that it trained."""
    found = _VICUNA_PROMPT.fullmatch(prompt.value) if isinstance(prompt.value, str) else None
    return found[1] if found else prompt.value


def _rated_replies(completions: Cell) -> list[dict[str, Any]]:
    """A reply's score is its mean rating over all aspects. `datasets` stores the list as an object of lists."""
    value = parse(completions.value) if isinstance(completions.value, str) else completions.value
    try:
        if isinstance(value, dict):
            value = [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
        return [{"score": _mean_rating(item.get("annotations") or {}), **item} for item in value or ()]
    except (AttributeError, TypeError, ValueError):
        raise completions.unexpected('replies that each have a "response" and "annotations"') from None


def _mean_rating(aspects: dict[str, Any]) -> float | None:
    try:
        return fmean(float(aspect["Rating"]) for aspect in aspects.values())
    except (KeyError, TypeError, ValueError):  # the judge sometimes gave none
        return None


def _safe_winner(safer: Cell, better: Cell, *are_safe: Cell) -> object:
    """The more helpful reply wins only if it is marked safe."""
    index = _zero_or_one(better)
    is_safe = index is not None and number(are_safe[index]) == 1
    return better.value if is_safe or is_blank(safer.value) else safer.value


def _signed(column: str) -> dict[str, Derived]:
    return {"winner": Derived(column, _by_sign), "margin": Derived(column, _strength)}


_VLFEEDBACK: dict[str, str | Derived] = {"question": "prompt", "responses": Derived("completions", _rated_replies)}

KNOWN = (
    Known("VLFeedback", "prompt completions models image", _VLFEEDBACK),
    Known("VLFeedback", "prompt completions img_path", _VLFEEDBACK),
    Known("mDPO", "img_path prompt chosen rejected", {"question": Derived("prompt", _without_template)}),
    Known(
        "HelpSteer 3",
        "context response1 response2 overall_preference",
        {"messages": "context", **_signed("overall_preference")},
    ),
    Known(
        "HelpSteer 2",
        "prompt response_1 response_2 preference_strength",
        {"question": Derived("prompt", _helpsteer_turns), **_signed("preference_strength")},
    ),
    Known(
        "HelpSteer",
        "prompt response helpfulness correctness coherence",
        {"question": Derived("prompt", _helpsteer_turns), "scores": "helpfulness"},
    ),
    Known(
        "SHP",
        "history human_ref_A human_ref_B labels",
        {
            "question": "history",
            "response_a": "human_ref_A",
            "response_b": "human_ref_B",
            "winner": Derived("labels", _shp_winner),
        },
    ),
    Known(
        "PKU-SafeRLHF",
        "response_0 response_1 better_response_id safer_response_id",
        {
            "winner": Derived(
                "safer_response_id", _safe_winner, "better_response_id is_response_0_safe is_response_1_safe"
            )
        },
    ),
    Known(
        "RewardBench 2",
        "chosen rejected num_correct",
        {"chosen": Derived("chosen", _as_list), "rejected": Derived("rejected", _as_list)},
    ),
    Known(
        "summarize_from_feedback",
        "info summaries choice",
        {"prompt": Derived("info", _post), "responses": "summaries", "ranks": Derived("choice", _ranks_by_choice)},
    ),
    Known(
        "Auto-J",
        "scenario label prompt response1 response2",
        {"winner": Derived("label", _autoj_winner, "response1 response2")},
        spelled="response 1",
    ),
    Known(
        "Step-DPO",
        "prompt initial_reason_steps chosen rejected",
        {"prompt": Derived("prompt", _with_steps, "initial_reason_steps")},
    ),
    Known("WebGPT", "question answer_0 answer_1 score_0 score_1", {"question": Derived("question", _full_text)}),
    Known(
        "Arena",
        "prompt response_a response_b winner_model_a winner_model_b winner_tie",
        {
            "question": Derived("prompt", _arena_question),
            "response_a": Derived("response_a", _arena_reply, "prompt"),
            "response_b": Derived("response_b", _arena_reply, "prompt"),
            "winner": Derived("winner_model_a", _arena_winner, "winner_model_b winner_tie"),
        },
    ),
    Known(
        "Vertex AI",
        "contents completions",
        {"messages": "contents", "system": Derived("system_instruction", _text_of_parts)},
    ),
)
