"""Replies from transformers' own `generate`, in batches of prompts of similar length."""

from collections.abc import Container, Generator, Iterable, Iterator
from itertools import islice

import torch
from transformers import GenerationConfig

from prefpad.collate.images import BatchImages
from prefpad.collate.pad import pad_examples
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.records import CUT, Text, TextExample
from prefpad.encode.chat.template import TemplateRefusedError
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import position_limit, vocabulary_size
from prefpad.encode.tokens import TokenExample, check_ids
from prefpad.engine.memory.free import is_out_of_memory
from prefpad.errors import PrefPadError
from prefpad.loop.records import Drawn, Sampling, as_written
from prefpad.loop.replies import ReplyReader
from prefpad.models.runs import LoadedRun
from prefpad.models.tokenizers import end_tokens
from prefpad.models.weights import base_model
from prefpad.notices import say

_BATCHES_SORTED = 32
_INEXACT = "replies that training will not encode token for token as the model wrote them"
_OWN_SETTINGS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "suppress_tokens")
_SHAPING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}

Prompt = tuple[int, TextExample, TokenExample]


class LocalSampler:
    def __init__(self, run: LoadedRun, encoder: Encoder, sampling: Sampling, batch_size: int) -> None:
        """`batch_size` counts replies. A prompt's replies always share a batch."""
        self.run = run
        self.encoder = encoder
        self.sampling = sampling
        self.prompts_a_batch = max(batch_size // sampling.n, 1)
        self.ends = end_tokens(run.model, run.tokenizer)
        self.reader = ReplyReader(encoder, self.ends)
        base = base_model(run.model)
        own = base.generation_config
        shaping = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        if unused := [name for name, idle in _SHAPING.items() if getattr(own, name, None) not in (None, idle)]:
            say(f"Only --temperature and --top-p shape the replies, so the model's own {', '.join(unused)} is unused.")
        # transformers would fill whatever is left unset here from the model's config, so that is replaced.
        self.config = run.model.generation_config = base.generation_config = GenerationConfig(
            **{name: getattr(own, name, None) for name in _OWN_SETTINGS},
            **({"do_sample": True, **shaping} if sampling.temperature else {"do_sample": False}),
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=self.ends or None,
            pad_token_id=run.pad_id,
            use_cache=True,
        )

    def draw(
        self, examples: Iterable[TextExample], done: Container[int], counts: RowCounts
    ) -> Generator[Drawn, None, None]:
        """Batches are formed as if none were `done`, so that each gets the same random numbers in a resumed run."""
        prompts = self._encoded(examples, counts)
        size = self.prompts_a_batch
        while window := sorted(islice(prompts, size * _BATCHES_SORTED), key=lambda found: -len(found[2].prompt)):
            for batch in (window[start : start + size] for start in range(0, len(window), size)):
                if any(number not in done for number, *_ in batch):
                    yield from (drawn for drawn in self._generate(batch, counts.remarks) if drawn.number not in done)

    def _encoded(self, examples: Iterable[TextExample], counts: RowCounts) -> Iterator[Prompt]:
        limit = position_limit(self.run.model.config)
        new = self.sampling.max_new_tokens
        for number, example in enumerate(examples):
            try:
                tokens = self.encoder.encode_prompt(example, counts.remarks)
            except TemplateRefusedError as error:
                counts.skip(str(error), example.origin)
                continue
            check_ids(tokens.prompt, vocabulary_size(self.run.model), example.origin)
            if not len(tokens.prompt):
                counts.skip("prompt with no tokens", example.origin)
            elif limit and len(tokens.prompt) + new * (not self.encoder.settings.seq2seq) > limit:
                counts.skip(f"too long for the model's {limit} positions, with {new} new tokens", example.origin)
            else:
                yield number, example, tokens

    def _generate(self, batch: list[Prompt], remarks: Notices) -> Iterator[Drawn]:
        rows = [tokens for *_, tokens in batch for _ in range(self.sampling.n)]
        seq2seq = self.encoder.settings.seq2seq
        padded = pad_examples(rows, self.run.pad_id, left=not seq2seq)
        width = padded["input_ids"].shape[1]
        device = self.run.device
        inputs = {
            "input_ids": torch.tensor(padded["input_ids"], device=device),
            "attention_mask": torch.tensor(padded["attention_mask"], device=device),
        }
        torch.manual_seed(self.sampling.seed_for(batch[0][0]))
        try:
            if self.encoder.images and any(row.images for row in rows):
                inputs |= BatchImages.of(rows, self.encoder.images).model_inputs(inputs["input_ids"])
            output = self.run.model.generate(**inputs, generation_config=self.config)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise PrefPadError(
                f"{rows[0].origin}: out of memory on {len(rows)} replies to prompts of up to {width} tokens. "
                "Run the command again with a lower --batch-size, and it goes on from here."
            ) from None
        written = iter(output[:, 1 if seq2seq else width :].tolist())
        for number, example, tokens in batch:
            found = [self._reply(example, tokens, new, remarks) for new in islice(written, self.sampling.n)]
            yield Drawn(number, [reply for reply, _ in found], [reason for _, reason in found])

    def _reply(self, example: TextExample, tokens: TokenExample, new: list[int], remarks: Notices) -> tuple[Text, str]:
        """With its finish reason. Special tokens are kept, as training must see them."""
        end = next((at for at, token in enumerate(new) if token in self.ends), None)
        reason = CUT if end is None else "stop"
        prompt = tokens.prompt.tolist()
        if self.encoder.settings.seq2seq:
            return self.reader.decode([], new[:end]), reason
        if isinstance(example.prompt, str):
            return self.reader.decode(prompt, new[:end]), reason
        message, is_exact = self.reader.read(example, prompt, new[:end])
        if not is_exact and end:
            remarks.add(_INEXACT, example.origin)
        return as_written([message]), reason
