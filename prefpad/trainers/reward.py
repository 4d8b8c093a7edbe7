"""`PrefPadRewardTrainer`: TRL's reward loss and metrics, on rewards from the packed pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from accelerate.utils import is_peft_model
from datasets import Dataset
from trl import RewardTrainer

from prefpad.data.records import Origin
from prefpad.encode.table import any_ends_with, origin_of
from prefpad.errors import PrefPadError
from prefpad.modeling.loading import separate_pad_from_eos
from prefpad.notices import say
from prefpad.trainers.base import PrefPadTrainer, as_lists, default_config
from prefpad.trainers.batches import Row
from prefpad.trainers.config import PrefPadRewardConfig
from prefpad.trainers.data import Encoded, column


class PrefPadRewardTrainer(PrefPadTrainer, RewardTrainer):
    """A `trl.RewardTrainer` that computes no padding and each shared prefix once, and reads the last real token.

    It takes TRL's arguments. A dataset may also be a path, a folder from `prefpad prepare` or a Hub name. `packing`
    overrides the config's setting.
    """

    _task = "reward"

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Any = None,
        optimizers: Any = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        packing: bool | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "packing", "__class__")}
        given["args"] = args or default_config(PrefPadRewardConfig, model, "Reward")
        self._construct(super().__init__, given, packing)

    def _before_trl(self, given: dict[str, Any]) -> None:
        args, given["processing_class"] = given["args"], self._text_tokenizer
        if self._with_images:
            raise PrefPadError("The data has images, which TRL's reward trainer cannot use. Remove that column.")
        if args.chat_template_path and self._options.chat_template:
            raise PrefPadError("`chat_template` and `chat_template_path` are both set. Keep one.")
        peft = given["peft_config"]
        if peft is not None and peft.task_type != "SEQ_CLS" and not getattr(peft, "modules_to_save", None):
            peft.task_type = "SEQ_CLS"
            say('The adapter\'s `task_type` is set to "SEQ_CLS", so that the reward head is trained and saved.')

    def _set_up(self) -> None:
        adapted, tokenizer, data = is_peft_model(self.model), self._text_tokenizer, self.train_dataset
        base = self.model.get_base_model() if adapted else self.model
        if hasattr(base, "score"):  # a decoder, which is read at its last token that is not padding
            # An adapter cannot store a new pad token, so it keeps its base model's wherever that does no harm.
            if not adapted or not isinstance(data, Dataset) or any_ends_with(data, tokenizer.pad_token_id):
                separate_pad_from_eos(tokenizer, self._vocab_size)
                base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
            if adapted:
                say(
                    "An adapter stores no model config. Load it with the tokenizer that is saved beside it, and pass "
                    "`num_labels=1, pad_token_id=tokenizer.pad_token_id`."
                )
        super()._set_up()

    def _check_columns(self, encoded: Encoded, args: Any) -> None:
        if not isinstance(encoded, Dataset):
            return
        from_scores = getattr(args, "margin_from_scores", False)
        names = ["score_chosen", "score_rejected"] if from_scores else sorted({"margin"} & set(encoded.column_names))
        for name in names:
            missing = np.flatnonzero(np.isnan(column(encoded, name))) if name in encoded.column_names else [0]
            if len(missing):
                raise _no_margin(encoded[int(missing[0])], name)
        if from_scores and "margin" in encoded.column_names:
            say("The data's `margin` column is ignored, because `margin_from_scores` is set.")

    def _row_adapter(self) -> Callable[[Row], Row]:
        from_scores = getattr(self.args, "margin_from_scores", False)
        return partial(_reward_row, from_scores=from_scores, whole=not self._own_collator)


def _reward_row(row: Row, *, from_scores: bool, whole: bool) -> Row:
    """With `whole`, the row takes the form that TRL gives a reward collator: two sequences, and no prompt."""
    row = as_lists(row) if whole else dict(row)
    if from_scores:
        for name in ("score_chosen", "score_rejected"):
            if row.get(name) is None:
                raise _no_margin(row, name)
        row["margin"] = row["score_chosen"] - row["score_rejected"]
    if whole:
        prompt = row.pop("prompt_ids")
        for side in ("chosen", "rejected"):
            row[f"{side}_ids"] = prompt + row[f"{side}_ids"]
            row.pop(f"{side}_scored", None)
    return row


def _no_margin(row: Row, name: str) -> PrefPadError:
    where = origin_of(row, Origin("the data", 0, "row"))
    return PrefPadError(
        f'{where}: "{name}" is missing, so the pair has no margin. Give it to every pair, or use no margins.'
    )
