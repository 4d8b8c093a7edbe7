"""A saved model, ready to score sequences outside a trainer."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from prefpad.core.groups import Group, Sample, samples_of
from prefpad.encode.images import ImageEncoder
from prefpad.encode.saved import RunSettings
from prefpad.encode.settings import vocabulary_size
from prefpad.encode.tokens import check_ids
from prefpad.engine.check.support import rope_threshold
from prefpad.engine.heads import Head, RewardHead, TokenHead
from prefpad.engine.memory.plan import Limits
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import Scorer
from prefpad.engine.tower import FeatureCache, Tower, obstacle_to_tower
from prefpad.errors import PrefPadError
from prefpad.models.framing import mark_segments, may_know_segments
from prefpad.models.loading import is_reward_model, load_reference_adapter
from prefpad.models.runs import Placement, load_run
from prefpad.models.tokenizers import takes_images
from prefpad.models.weights import as_reference, is_adapted
from prefpad.notices import say, warn
from prefpad.objectives.base import Objective
from prefpad.training.learner import Learner


def head_of(name: str, adapter: str | None = None, *, trust_remote_code: bool = False) -> Head:
    return RewardHead() if is_reward_model(name, adapter, trust_remote_code=trust_remote_code) else TokenHead()


class SavedModelScorer:
    """A model, with or without an adapter, that gives each sequence a log-probability or a reward."""

    def __init__(
        self,
        name: str,
        adapter: str | None,
        tokenizer: PreTrainedTokenizerBase,
        head: Head,
        placement: Placement,
        limits: Limits,
        revision: str | None = None,
        images: ImageEncoder | None = None,
        record: RunSettings | None = None,
    ) -> None:
        kind = {"reward": not head.generates, "all_labels": isinstance(head, RewardHead) and head.label is not None}
        run = load_run(name, adapter, placement, tokenizer=tokenizer, revision=revision, record=record, **kind)
        self.run = run
        self.name = adapter or name
        self.head = head
        self.device = run.device
        self.adapted = is_adapted(run.model)
        if self.adapted and head.generates and load_reference_adapter(run.model, self.name):
            say(f"{self.name} continued an earlier adapter, so that one is its reference, as it was in training.")
        self.runner = Runner(Scorer(run.model, head, run.pad_id, self.device), tokenizer, limits)
        if not head.generates and may_know_segments(self.name, tokenizer):
            mark_segments(self.runner.scorer.base, tokenizer)
        self.images = images
        self.features = FeatureCache()
        self._ready = self._met_images = self._met_long_rows = False

    def take_images(self) -> str | None:
        """Have the engine run the vision tower. Returns the reason if it cannot."""
        scorer = self.runner.scorer
        if self.images is None or not takes_images(scorer.base.config):
            raise PrefPadError(
                f"The data has images, and {self.name} takes only text. Name a vision-language model, or, to read the "
                "text alone, add images= to --columns."
            )
        if scorer.virtual_tokens:
            raise PrefPadError(f"{self.name} holds virtual tokens, which move the places of an image's tokens.")
        if (reason := obstacle_to_tower(scorer.base)) is None:
            scorer.tower = Tower(scorer.base, self.images, self.features, sharded=False)
        return reason

    def prepare(self) -> None:
        """Choose the layout and the size of a pass."""
        if (tower := self.runner.scorer.tower) is not None:
            tower.parts.requires_grad_(False)  # so that its features are reused
        verdict = self.runner.prepare()
        self.runner.inference_plan = None
        self._ready = True
        if tower is not None:
            tower.refresh(self.runner.scorer.model)
        if not verdict.difference.ok:
            raise PrefPadError(
                f"{self.name} scores a batch differently from its sequences alone. See `prefpad verify`."
            )
        if verdict.reason:
            say(f"Batches are padded for {self.name}: {verdict.reason}. {verdict.detail}".strip())
        for note in verdict.notes:
            warn(note)
        if tokens := self.runner.plan_inference().split:
            say(f"A pass of {self.name} takes up to {tokens:,} tokens.")

    def score(
        self, groups: Sequence[Group], *, without_adapter: bool = False, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """One number for each reply, group after group. `without_adapter` gives those of the model before training.

        `weights` has one for each scored token, by which its log-prob counts.
        """
        scorer = self.runner.scorer
        samples = samples_of(self.readable(groups))
        shown = any(sample.images for sample in samples)
        if shown and not self._met_images:  # only now, so that text alone never depends on the tower
            reason = self.take_images()
            self._met_images = True
            self._ready = self._ready and reason is not None
            if reason:
                say(f"{self.name} scores each sequence of a batch with images alone, which is slower: {reason}.")
        one_by_one = (shown and scorer.tower is None) or any(map(self._rescales, samples))
        if not (self._ready or one_by_one):
            self.prepare()
        with torch.no_grad(), as_reference(scorer.model) if without_adapter else nullcontext():
            if one_by_one:
                values = np.concatenate(list(map(self._alone, samples)))
            else:
                values = Learner(self.runner, Objective()).score([groups])[0].policy.values.cpu().double().numpy()
        firsts = np.cumsum([0, *(group.replies for group in groups)])
        replies = [
            first + sample.reply for first, group in zip(firsts, groups, strict=False) for sample in group.samples
        ]
        values = values if weights is None else values * weights
        return np.bincount(np.repeat(replies, self.head.sizes(samples)), values, minlength=firsts[-1])

    def _rescales(self, row: Sample) -> bool:
        """Whether dynamic or long RoPE rescales this row's positions, and so those of all others in its batch."""
        threshold = rope_threshold(self.runner.scorer.config)
        if threshold is None or len(row.ids) <= threshold:
            return False
        if not self._met_long_rows:
            self._met_long_rows = True
            say(f"{self.name} rescales positions past {threshold:,} tokens, so such a batch is scored row by row.")
        return True

    def _alone(self, row: Sample) -> np.ndarray:
        model = self.runner.scorer.model
        values = self.head.alone(model, row, self.device).values
        if self._rescales(row):  # dynamic RoPE keeps its longest length until a short call resets it
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=False)
        return values.cpu().double().numpy()

    def readable(self, groups: Sequence[Group]) -> Sequence[Group]:
        size = vocabulary_size(self.runner.scorer.base)
        for group in groups:
            check_ids(np.concatenate([sample.model_ids for sample in group.samples]), size, group.origin)
        return groups
