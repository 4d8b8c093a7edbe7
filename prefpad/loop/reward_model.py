"""A sequence classifier as a grader. Each reply scores as it does alone, and a prompt is computed once for all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import PretrainedConfig

from prefpad.core.groups import Group, groups_of
from prefpad.data.counts import RowCounts
from prefpad.data.records import TextExample
from prefpad.data.values import quoted
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.engine.heads import RewardHead
from prefpad.errors import PrefPadError
from prefpad.loop.graders import Grade, Grader
from prefpad.models.loading import is_classifier
from prefpad.training.saved import SavedModelScorer


def reward_head(name: str, config: PretrainedConfig, label: str | None) -> RewardHead:
    """Where the labels exclude each other, a logit means something only beside the others, so we take the log-odds."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)] if is_classifier(config) else []
    if len(names) < 2:
        if label is not None:
            raise PrefPadError(f"{name} gives one score, so there is no label to choose. Leave --label out.")
        return RewardHead()
    for spellings in (names, [*map(str.casefold, names)], [*map(str, range(len(names)))]):
        if label in spellings:
            exclusive = config.problem_type in (None, "single_label_classification")
            return RewardHead(spellings.index(label), exclusive)
    wrong = "" if label is None else f", and {label!r} is none of them"
    raise PrefPadError(f"{name} has the labels {quoted(names)}{wrong}. Name the one to reward with --label.")


class RewardModel(Grader):
    name = "model"

    def __init__(self, scorer: SavedModelScorer, encoder: Encoder, described: str) -> None:
        """The `encoder`'s `as_chat` is decided, so that it is the same in every batch."""
        self.scorer = scorer
        self.encoder = encoder
        self.described = described
        self._counts = RowCounts()

    def grade(self, batch: Sequence[TextExample]) -> list[list[Grade]]:
        # Each reply is fitted to the length limit alone, or a long one would cut the prompt of the others.
        singles = [[replace(example, replies=(reply,), label=True) for reply in example.replies] for example in batch]
        encoded = self.encoder.encode((single for own in singles for single in own), self._counts, keep_equal=True)
        items = {id(item.example): item for item in encoded}
        found = [[items.get(id(single)) for single in own] for own in singles]
        distinct = [{_ids(item): item for item in own if item} for own in found]  # equal ids get equal scores
        groups = [self._group(list(own.values())) for own in distinct if own]
        scores = iter(self.scorer.score(groups).tolist() if groups else ())
        grades = []
        for example, own, unique in zip(batch, found, distinct, strict=True):
            by_ids = {ids: next(scores) for ids in unique}
            if not np.isfinite(list(by_ids.values())).all():
                raise PrefPadError(f"{example.origin}: a score is not finite. Use --dtype bfloat16 or float32.")
            grades.append([_grade(item, by_ids) for item in own])
        return grades

    def summary(self) -> str:
        kinds = {"could not read": self._counts.skipped, "read cut": self._counts.cut, "read": self._counts.remarks}
        told = (
            f"Replies that the reward model {how}: {found.describe()}." for how, found in kinds.items() if found.counts
        )
        return " ".join(told)

    def _group(self, items: list[EncodedExample]) -> Group:
        groups = groups_of([item.fitted for item in items], None, self.scorer.images)
        return groups[0].part(replace(one, reply=at) for at, group in enumerate(groups) for one in group.samples)


def _ids(item: EncodedExample) -> bytes:
    return np.concatenate([item.fitted.prompt, *item.fitted.replies]).tobytes()


def _grade(item: EncodedExample | None, scores: dict[bytes, float]) -> Grade:
    if item is None:
        return Grade(None, "reply that the reward model could not read")
    tokens = len(item.whole.replies[0])
    is_cut = len(item.fitted.replies[0]) < tokens
    return Grade(scores[_ids(item)], "reply cut by --max-length" if is_cut else None, item.whole.size)
