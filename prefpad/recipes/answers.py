"""A few held-out prompts, answered before and after training."""

import textwrap
from itertools import islice
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState

from prefpad.encode.settings import position_limit
from prefpad.models.stopping import end_tokens
from prefpad.notices import printable, warn

_NEW_TOKENS = 96
_ROWS_SEARCHED = 1000
_PROMPT_CHARACTERS = 600


class Answers(TrainerCallback):
    """Decoding is greedy, so it draws no random number, and the run is the same with and without it."""

    def __init__(self, trainer: Trainer, count: int) -> None:
        self.trainer, self.tokenizer = trainer, getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self.prompts: list[tuple[int, ...]] = []
        self.before: list[str] = []
        if not trainer.model.can_generate():
            warn("--sample_prompts is ignored, because a reward model writes no text.")
        elif trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            warn("--sample_prompts is ignored for a sharded model. Generate from the saved one instead.")
        else:
            rows = islice(trainer.eval_dataset or (), _ROWS_SEARCHED)
            texts = (row for row in rows if row.get("prompt_ids") and not row.get("prompt_images"))
            distinct = dict.fromkeys(tuple(row["prompt_ids"]) for row in texts)
            self.prompts = list(distinct)[:count]
            if len(self.prompts) < count:
                warn(f"--sample_prompts asks for {count} held-out text prompts, and {len(self.prompts)} were found.")

    def on_train_begin(self, args: object, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self.before = self._answers()

    def compared(self) -> str:
        """Every line of the texts is indented, so that none can pass for a heading."""
        blocks = []
        for prompt, before, after in zip(self.prompts, self.before, self._answers(), strict=True):
            asked = self.tokenizer.decode(prompt, skip_special_tokens=True).strip()
            asked = asked if len(asked) <= _PROMPT_CHARACTERS else f"…{asked[-_PROMPT_CHARACTERS:]}"
            parts = {"Prompt": asked, "Before": before, "After": after}
            shown = {name: textwrap.indent(printable(text), " " * 8).lstrip() for name, text in parts.items()}
            blocks.append("".join(f"\n{name:8}{text}" for name, text in shown.items()))
        return "\n".join(blocks)

    def _answers(self) -> list[str]:
        model, tokenizer, found = self.trainer.model, self.tokenizer, []
        training, seq2seq = model.training, model.config.is_encoder_decoder
        ends = end_tokens(model, tokenizer)
        model.eval()
        for prompt in self.prompts:
            ids = torch.tensor([prompt], device=model.device)
            room = _NEW_TOKENS if seq2seq else (position_limit(model.config) or 1 << 30) - len(prompt)
            with self.trainer.accelerator.autocast():  # a trained head may be fp32 in a model of half precision
                written = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(_NEW_TOKENS, room),
                    do_sample=False,
                    use_cache=True,
                    eos_token_id=ends,
                    pad_token_id=tokenizer.pad_token_id,
                )[0, 1 if seq2seq else len(prompt) :].tolist()
            found.append(tokenizer.decode(written, skip_special_tokens=True).strip() + "…" * (written[-1] not in ends))
        model.train(training)
        return found
