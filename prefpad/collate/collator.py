"""`PrefPadCollator`: rows in any of the forms in use, to the padded batch that TRL's trainers expect."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from prefpad.collate.images import IMAGES, BatchImages, processor_inputs
from prefpad.collate.pad import (
    REFERENCE_COLUMNS,
    each_sample,
    group_arrays,
    has_kl_term,
    mismatched,
    number_columns,
    pad_examples,
    positions,
    rotated,
)
from prefpad.data.counts import Notices
from prefpad.data.pairs import example_from_row
from prefpad.data.records import DataKind, Origin
from prefpad.encode.backend import Tokenizer, id_limit
from prefpad.encode.encoder import WITHOUT_TEMPLATE, Encoder
from prefpad.encode.images import ImageEncoder
from prefpad.encode.settings import (
    EncodeSettings,
    Frame,
    position_limit,
    require_int,
    settings_from_config,
    vocabulary_size,
)
from prefpad.encode.tokens import (
    UNSCORED,
    TokenExample,
    check_ids,
    from_token_row,
    has_ids,
    kind_of_ids,
    numbers_of,
    origin_of,
)
from prefpad.encode.truncate import no_room_error, overlong_error, truncate
from prefpad.errors import PrefPadError, PrefPadWarning
from prefpad.notices import printable

_CUDNN_TILE = 128
_NUMBERS = {"dpo": ("ref_chosen_logps", "ref_rejected_logps"), "reward": ("margin",), "sft": ()}
_TOPICS = ("side", "mode", "drop", "cut", "equal", "reference", "start", "eos", "margin", "text", "KL")


class PrefPadCollator:
    """Collate preference data for TRL's `DPOTrainer`, `RewardTrainer` or `KTOTrainer`, or a plain `DataLoader`.

    A row holds token ids (`prompt_ids`, `chosen_ids`, `rejected_ids`; or whole sequences under `chosen_ids` or
    `input_ids_chosen`, with or without masks) or text (`prompt`, `chosen`, `rejected`, as strings or messages).
    The batch has the chosen rows first. Rows with a `label` and one `completion` or `completion_ids` give a batch for
    KTO. No row is ever dropped. Rows with `images` add the processor's tensors, such as `pixel_values`.

    >>> collate = PrefPadCollator(pad_token_id=0)
    >>> batch = collate([{"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}])
    >>> batch["input_ids"]
    tensor([[5, 6, 7, 8],
            [5, 6, 9, 0]])
    >>> batch["completion_mask"]
    tensor([[0, 0, 1, 1],
            [0, 0, 1, 0]])

    Args:
        tokenizer: Supplies the pad id, BOS and the vocabulary size, and encodes rows of text. For rows with
            images, give the model's processor.
        pad_token_id: Defaults to the tokenizer's pad token, or else its EOS.
        max_length: The longest sequence; None never cuts. The prompt shrinks first, down to `max_prompt_length`,
            and then the replies lose their ends.
        max_prompt_length: Defaults to half of `max_length`.
        prompt_truncation: The part that a long prompt loses: "start", "middle" or "end".
        as_chat: Whether plain text gets the chat template. By default it does, unless the row's replies continue its
            prompt. False gives TRL's ids.
        padding_side: "right" or "left". A batch padded on the left comes with `position_ids`.
        pad_to_multiple_of: Rounds the batch's width up. "auto" is 128 on an H100 or a B200, where cuDNN's attention
            gives NaN gradients at some other widths, and None elsewhere.
        vocab_size: Ids from this number up are refused. Defaults to the tokenizer's size.
        task: "dpo" adds `completion_mask` and reference log-probs; "reward" adds `margin`. By default, rows with
            a prompt are for DPO, and whole sequences and text with a `margin` are for a reward model. "sft" takes
            rows with `input_ids`, as TRL's `SFTTrainer` prepares them, and gives `labels`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        pad_token_id: int | None = None,
        max_length: int | None = 1024,
        max_prompt_length: int | None = None,
        prompt_truncation: str = "start",
        as_chat: bool | None = None,
        padding_side: str = "right",
        pad_to_multiple_of: int | Literal["auto"] | None = "auto",
        vocab_size: int | None = None,
        task: str | None = None,
    ) -> None:
        self._images = ImageEncoder.of(tokenizer)
        self._shares_images = False
        self.processor = self._images.processor if self._images else None
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor wraps one
        if self.processor is not None and not tokenizer.chat_template:
            tokenizer.chat_template = self.processor.chat_template
        if tokenizer is not None and not hasattr(tokenizer, "pad_token_id"):
            raise PrefPadError(f"`tokenizer` is {tokenizer!r:.60}; expected a tokenizer, or `pad_token_id=` by name.")
        require_int("pad_token_id", pad_token_id, 0)
        if pad_to_multiple_of == "auto":
            pad_to_multiple_of = _CUDNN_TILE if _prefers_cudnn() else None
        require_int("pad_to_multiple_of", pad_to_multiple_of, 1)
        require_int("vocab_size", vocab_size, 1)
        if padding_side not in ("right", "left"):
            raise PrefPadError(f'`padding_side` is {padding_side!r}; expected "right" or "left".')
        if task not in (None, *_NUMBERS):
            raise PrefPadError(f'`task` is {task!r}; expected "dpo", "reward", "sft" or None.')
        # A trainer may yet add tokens to the tokenizer, or give it a pad token. What was not set here follows it.
        self._ids_known = None if tokenizer is None or vocab_size else id_limit(tokenizer)
        self._tokenizers_pad = _own_pad_id(tokenizer) if tokenizer is not None and pad_token_id is None else None
        if tokenizer is not None:
            vocab_size = vocab_size or id_limit(tokenizer)
            pad_token_id = _own_pad_id(tokenizer) if pad_token_id is None else pad_token_id
        if pad_token_id is None:
            raise PrefPadError("There is no pad id. Pass `pad_token_id=`, or a tokenizer with a pad or an EOS token.")
        if vocab_size is not None and pad_token_id >= vocab_size:
            raise PrefPadError(
                f"The pad id {pad_token_id} is outside the vocabulary of {vocab_size}. Choose an existing token, or "
                "resize the model's embeddings."
            )
        self.tokenizer = tokenizer
        self.pad_token_id = int(pad_token_id)
        self.padding_side = padding_side
        self.pad_to_multiple_of = pad_to_multiple_of
        self.vocab_size = vocab_size
        self.task = task
        self._positions: int | None = None
        self._makes_kl: bool | None = None  # for rows that bring no KL reply; by default, if they are text
        self._warned = torch.zeros(len(_TOPICS), dtype=torch.bool)
        with suppress(RuntimeError):  # DataLoader workers share these flags, where the system has shared memory
            self._warned.share_memory_()
        self._use(EncodeSettings(max_length, max_prompt_length, as_chat=as_chat, prompt_truncation=prompt_truncation))
        if padding_side == "left" and self._frame.encoder:
            self.padding_side = "right"
            self._warn("side", "Padding on the right: an encoder reads its first token and sets its own positions.")

    @classmethod
    def from_config(cls, tokenizer: Any, args: Any, model: Any = None) -> "PrefPadCollator":
        """Take the settings from one of TRL's configs, which TRL does not apply to a custom collator.

        With `model`, ids are checked against its embeddings, and `max_length` against its positions.
        """
        if not hasattr(args, "max_length"):
            raise PrefPadError(f"`args` is a {type(args).__name__}; expected a `DPOConfig` or a `RewardConfig`.")
        if isinstance(model, str):
            raise PrefPadError(f"`model` is the name {model!r}; pass the loaded model, or leave it out.")
        given = tokenizer
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        task = "reward" if hasattr(args, "center_rewards_coefficient") else "dpo"
        task = "sft" if hasattr(args, "assistant_only_loss") else task
        settings = settings_from_config(args, getattr(model, "config", None), generates=task != "reward")
        multiple = getattr(args, "pad_to_multiple_of", None)  # left as "auto" only where TRL picks 128
        pad_token = getattr(args, "pad_token", None)
        if pad_token and pad_token not in tokenizer.get_vocab():
            raise PrefPadError(f"`pad_token` is {pad_token!r}, which the tokenizer lacks. Choose one of its tokens.")
        collator = cls(
            given,
            pad_token_id=tokenizer.convert_tokens_to_ids(pad_token) if pad_token else None,
            pad_to_multiple_of=_CUDNN_TILE if multiple == "auto" else multiple,
            vocab_size=None if model is None else vocabulary_size(model),
            task=None if hasattr(args, "desirable_weight") else task,
        )
        if collator.task is None:
            collator._makes_kl = has_kl_term(args.loss_type)
        collator._use(settings)
        collator._ids_known = id_limit(tokenizer)
        collator._positions = None if model is None else position_limit(model.config)
        if getattr(args, "truncation_mode", None) == "keep_end":
            collator._warn("mode", "`truncation_mode` is ignored: prompts are cut first, then the replies' ends.")
        return collator

    def sharing_images(self, images: ImageEncoder) -> "PrefPadCollator":
        """A copy for prefpad's own trainers. It hands on each distinct image once, for the engine to run the tower."""
        twin = copy.copy(self)
        twin._images = images
        twin._shares_images = True
        return twin

    @property
    def max_length(self) -> int | None:
        return self._settings.max_length

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if isinstance(rows, Mapping) or not hasattr(rows, "__len__") or not len(rows):
            problem = "empty" if isinstance(rows, Sequence) else f"a {type(rows).__name__}"
            raise PrefPadError(f"The batch is {problem}; expected a list with one mapping for each pair.")
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise PrefPadError(
                    f"Row {index} of the batch is a {type(row).__name__}; expected a mapping with a pair's columns."
                )
        task = self.task or self._task_of(rows)
        if self.pad_token_id == self._tokenizers_pad and (pad_id := _own_pad_id(self.tokenizer)) is not None:
            self.pad_token_id = self._tokenizers_pad = pad_id
        examples = [self._read(row, origin_of(row, Origin("the batch", i, "row")), task) for i, row in enumerate(rows)]
        kind = examples[0].kind
        for example in examples:
            if task == "dpo" and not len(example.prompt) and kind is not DataKind.SUPERVISED:
                self._give_context(example)
            if not len(example.prompt) + min(map(len, example.replies)):
                raise PrefPadError(f"{example.origin}: a sequence has no tokens. Remove the row.")
            if example.kind is not kind:
                raise PrefPadError(
                    f"{example.origin}: the batch mixes pairs with unpaired rows, or other kinds. Give it one kind."
                )
        if kind is DataKind.SUPERVISED:  # its loss is a sum over tokens, so a sample can have a row of its own
            examples = [sample for example in examples for sample in each_sample(example)]
        batch = self._pad(examples, left=self._pads_left(examples))
        if task == "reward" and kind is not DataKind.UNPAIRED:
            self._check_reward_position(examples)
        if kind is DataKind.SUPERVISED:
            batch["labels"] = np.where(batch.pop("completion_mask"), batch["input_ids"], UNSCORED)
        elif kind is DataKind.GROUPS:
            batch |= group_arrays(examples, rows)
        elif kind is DataKind.UNPAIRED:
            batch |= self._kl_rows(rows, examples)
            batch["label"] = np.array([example.label for example in examples])
            for row, example in zip(rows, examples, strict=True):
                example.numbers = numbers_of(row, REFERENCE_COLUMNS, example.origin)
            batch |= number_columns(examples, *([key] for key in REFERENCE_COLUMNS))
        else:
            batch |= number_columns(examples, _NUMBERS[task], ["target"], ["weight"])
            if task == "reward":
                del batch["completion_mask"]
            elif self.task is None and "margin" in examples[0].numbers:
                self._warn(
                    "margin", '"margin" is left out, as rows with "prompt_ids" are for DPO. See `task="reward"`.'
                )
        return {key: torch.from_numpy(array) for key, array in batch.items()} | self._image_inputs(examples, batch)

    def _image_inputs(self, examples: list[TokenExample], batch: dict[str, np.ndarray]) -> dict[str, Any]:
        if (shown := next((example for example in examples if example.images), None)) is None:
            return {}
        if self._images is None:
            raise PrefPadError(f"{shown.origin}: the row has an image. Give the collator the model's processor.")
        if self._shares_images:
            return {IMAGES: BatchImages.of(examples, self._images)}
        return processor_inputs(examples, self._images, batch)

    def _pads_left(self, examples: list[TokenExample]) -> bool:
        if self.padding_side == "right":
            return False
        if examples[0].kind is DataKind.UNPAIRED:
            self._warn("side", "Padding on the right: TRL's KTO trainer cannot give the KL rows their own positions.")
        elif any(example.images for example in examples):
            self._warn("side", "A batch with images is padded on the right, so that the model sets its positions.")
        else:  # the samples of one reply would each need positions of their own
            return all(rewinds is None for example in examples for rewinds in example.rewinds)
        return False

    def _kl_rows(self, rows: Sequence[Mapping[str, Any]], examples: list[TokenExample]) -> dict[str, np.ndarray]:
        """The mismatched rows of KTO's KL term: each prompt with the KL reply that it brings, or its neighbour's."""
        if any(has_ids(row, "KL_completion") for row in rows):
            given = zip(rows, examples, strict=True)
            others = [from_token_row(row, own.origin, own.kind, ["KL_completion"]) for row, own in given]
        elif kind_of_ids(rows[0]) is None if self._makes_kl is None else self._makes_kl:
            others = rotated(examples)
        else:
            return {}
        kl_rows = [mismatched(own, other, self.max_length) for own, other in zip(examples, others, strict=True)]
        for row, other in zip(kl_rows, others, strict=True):
            if len(row.replies[0]) < len(other.replies[0]):
                self._warn("KL", f"{row.origin}: its KL reply was cut to `max_length`. Later cuts are not reported.")
        return {f"KL_{key}": array for key, array in self._pad(kl_rows).items()}

    def _pad(self, examples: Sequence[TokenExample], *, left: bool = False) -> dict[str, np.ndarray]:
        limit = self._positions or 0
        batch = pad_examples(examples, self.pad_token_id, left=left, multiple=self.pad_to_multiple_of, limit=limit)
        # Read as unsigned, a negative id is huge, so one pass finds both faults.
        if batch["input_ids"].view(np.uint64).max() >= (self.vocab_size or 2**63):
            self._follow_vocabulary()
            for example in examples:
                check_ids(np.concatenate([example.prompt, *example.replies]), self.vocab_size, example.origin)
        if left:
            batch["position_ids"] = positions(batch["attention_mask"])
        return batch

    def _follow_vocabulary(self) -> None:
        """A trainer that adds tokens to the tokenizer, as for `chat_template_path`, resizes the model to match."""
        if self._ids_known is not None and (limit := id_limit(self.tokenizer)) > self._ids_known:
            self._ids_known = limit
            self.vocab_size = max(self.vocab_size or 0, limit)

    def _use(self, settings: EncodeSettings) -> None:
        self._settings = settings = replace(settings, by_turn=False)  # TRL's trainers read a row as one sequence
        self._encoder = None if self.tokenizer is None else Encoder(self.tokenizer, settings, self._images)
        self._frame = Frame() if self._encoder is None else self._encoder.frame

    def _read(self, row: Mapping[str, Any], origin: Origin, task: str) -> TokenExample:
        start = task == "dpo" and self._frame.start is not None
        needs_pairs = self.task is not None
        kind = DataKind.SUPERVISED if task == "sft" else kind_of_ids(row)
        if kind or has_ids(row, "rejected") or has_ids(row, "prompt"):
            if kind is DataKind.UNPAIRED and needs_pairs:
                kind.require_pairs(origin)
            whole = from_token_row(row, origin, kind or DataKind.PAIRS)
            example = whole if self.max_length is None else truncate(whole, self._settings, self._frame, start=start)
        elif self._encoder is None:
            raise PrefPadError(
                f'{origin}: "chosen_ids" and "rejected_ids" are missing; the row has {list(row)}. Give token ids, '
                "or give the collator a tokenizer for rows of text."
            )
        else:
            values = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
            text = example_from_row(values, origin, needs_pairs=needs_pairs)
            encoded = self._encoder.encode_one(text, remarks := Notices(), start=start)
            whole = encoded.whole
            example = encoded.fitted
            if notes := [reason for reason in remarks.counts if reason != WITHOUT_TEMPLATE]:
                self._warn("text", f"{origin}, and any rows like it: {'; '.join(notes)}.")
        if example is not whole:
            self._report_cut(whole, example, precomputed="ref_chosen_logps" in example.numbers or "ref_logps" in row)
        return example

    def _report_cut(self, whole: TokenExample, example: TokenExample, *, precomputed: bool) -> None:
        if self._settings.overlong == "error":
            raise overlong_error(whole, self._settings)
        if example.images and example.unscored:
            raise no_room_error(whole, self._settings)
        if self._settings.overlong == "drop":
            self._warn("drop", '`overlong="drop"` is ignored: a collator cannot drop rows. prefpad\'s trainers can.')
        self._warn(
            "cut",
            f"{example.origin}: {whole.length} tokens were cut to `max_length` ({self.max_length}). Later cuts are not "
            "reported; `prefpad inspect` counts them all.",
        )
        if example.sides_equal and not whole.sides_equal:
            self._warn("equal", f"{example.origin}: the cut left both sides equal, so the pair teaches nothing.")
        if precomputed:
            self._warn(
                "reference",
                "A row with precomputed reference log-probs was cut. They are right only if they were computed at "
                "this `max_length`, and TRL's cache does not notice a change. That of prefpad's trainers does.",
            )

    @staticmethod
    def _task_of(rows: Sequence[Mapping[str, Any]]) -> str:
        for_dpo = [has_ids(row, "prompt") if has_ids(row) else row.get("margin") is None for row in rows]
        if len(set(for_dpo)) > 1:
            raise PrefPadError(
                f"Row {for_dpo.index(True)} of the batch is a DPO row, and row {for_dpo.index(False)} a reward row. "
                "Give every row the same columns, or pass `task=`."
            )
        return "dpo" if for_dpo[0] else "reward"

    def _give_context(self, example: TokenExample) -> None:
        """Nothing predicts a sequence's first token, so a reply with no prompt needs one before it."""
        if self._frame.start is None:
            self._warn("start", f"{example.origin}: with no prompt and no BOS, a reply's first token is not scored.")
        else:
            example.prompt = np.array([self._frame.start])

    def _check_reward_position(self, examples: list[TokenExample]) -> None:
        """A decoder's reward is read at the last token that is not its pad token, whatever the mask says.

        TRL gives the model the tokenizer's pad token. Without a tokenizer, the model may well have another than ours.
        """
        if self._frame.encoder:
            return
        model_pad = self.pad_token_id if self.tokenizer is None else _own_pad_id(self.tokenizer)
        if model_pad != self.pad_token_id and self.padding_side == "right":
            raise PrefPadError(
                f"The pad id {self.pad_token_id} is not the tokenizer's ({model_pad}), so a reward model would be read "
                "on the padding. Leave `pad_token_id` unset, or set `tokenizer.pad_token` to match."
            )
        ending = (each for each in examples if any(len(side) and side[-1] == model_pad for side in each.replies))
        if (example := next(ending, None)) is None:
            return
        problem = (
            f"{example.origin}: a sequence ends with the pad token (pad == EOS), so a reward model would be read one "
            "token early. Before you build the trainer, set `tokenizer.pad_token` to another token and pass that "
            "tokenizer as `processing_class`; or use PrefPadRewardTrainer, which does so itself."
        )
        if self.tokenizer is not None:
            raise PrefPadError(problem)
        self._warn("eos", problem)

    def _warn(self, topic: str, message: str) -> None:
        if not self._warned[index := _TOPICS.index(topic)]:
            self._warned[index] = True
            warnings.warn(printable(message), PrefPadWarning, stacklevel=3)


def _prefers_cudnn() -> bool:
    """Whether SDPA tries cuDNN's kernel first on this process's GPU."""
    return torch.cuda.is_available() and torch.version.hip is None and torch.cuda.get_device_capability()[0] in (9, 10)


def _own_pad_id(tokenizer: Tokenizer) -> int | None:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
