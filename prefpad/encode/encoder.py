"""Pairs of text to token ids.

Prompt and reply are tokenized joined, as the model meets them, and split where the prompt's own ids stop matching.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from prefpad.data import transcript_turns
from prefpad.data.records import Ledger, Message, Pair, Tally
from prefpad.encode.render import Rendered, Renderer, TemplateRefusedError, message_text, plain_form
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.encode.tokens import NUMBER_COLUMNS, TokenPair, shared_length
from prefpad.encode.truncate import fits, prompt_room, truncate
from prefpad.errors import PrefPadError

_BATCH = 256


@dataclass
class Account:
    """What became of a source's rows: `kept` pairs, those skipped (in `tally`), those cut, and other remarks."""

    tally: Tally = field(default_factory=Tally)
    kept: int = 0
    cut: Ledger = field(default_factory=Ledger)
    remarks: Ledger = field(default_factory=Ledger)

    def describe(self, name: str) -> str:
        parts = [f"{name}: {self.tally.rows} rows ({self.tally.layout}) gave {self.kept} pairs."]
        for title, ledger in (("Skipped", self.tally.skipped), ("Cut", self.cut), ("Note", self.remarks)):
            if ledger.counts:
                parts.append(f"{title}: {ledger.describe()}.")
        return " ".join(parts)


@dataclass(frozen=True, slots=True)
class Encoded:
    """A pair before and after it was fitted to `max_length`."""

    whole: TokenPair
    fitted: TokenPair


class Encoder:
    def __init__(self, tokenizer: Any, settings: EncodeSettings) -> None:
        self.settings = settings
        self.frame = Frame.of(tokenizer, seq2seq=settings.seq2seq)
        self.renderer = Renderer(tokenizer, self.frame, seq2seq=settings.seq2seq)
        self._special_ids = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]

    def encode(self, pairs: Iterable[Pair], account: Account) -> Iterator[Encoded]:
        """Yield the pairs that can be trained on, and enter the others in `account`."""
        remaining = iter(pairs)
        while batch := [self._with_settings(pair, account.remarks) for pair in islice(remaining, _BATCH)]:
            for pair, tokens in zip(batch, self._tokenize(batch), strict=True):
                if isinstance(tokens, TemplateRefusedError):
                    account.tally.skip(str(tokens), pair.origin)
                elif tokens.sides_equal:
                    templated = self.renderer.templated and not isinstance(pair.prompt, str)
                    cause = "the chat template renders" if templated else "the tokenizer encodes"
                    account.tally.skip(f"{cause} both replies alike", pair.origin)
                elif fitted := self.admit(tokens, account, pair):
                    yield Encoded(tokens, fitted)

    def encode_one(self, pair: Pair) -> Encoded:
        """Encode a pair that must not be dropped."""
        pair = self._with_settings(pair, Ledger())
        (tokens,) = self._tokenize([pair])
        if isinstance(tokens, TemplateRefusedError):
            raise PrefPadError(f"{pair.origin}: {tokens}. Mend the row, or give another chat template.")
        return Encoded(tokens, self._fit(tokens, pair))

    def admit(self, tokens: TokenPair, account: Account, pair: Pair | None = None) -> TokenPair | None:
        """Apply the policy for long pairs. Returns None for a pair that is skipped."""
        origin, limit = tokens.origin, self.settings.max_length
        if not len(tokens.chosen) or not len(tokens.rejected):
            account.tally.skip("a reply has no tokens", origin)
            return None
        fitted = tokens
        if not fits(tokens, self.settings):
            if self.settings.overlong == "error":
                raise PrefPadError(
                    f"{origin}: the pair has {tokens.length} tokens, and `max_length` is {limit}. Raise `max_length`, "
                    'or set `overlong` to "truncate" or "drop".'
                )
            if self.settings.overlong == "drop":
                account.tally.skipped.add(f"longer than {limit} tokens", origin)  # asked for, so fine under `strict`
                return None
            fitted = self._fit(tokens, pair)
            if fitted.sides_equal:
                account.tally.skip(f"the replies differ only beyond {limit} tokens", origin)
                return None
            prompt_cut = len(fitted.prompt) < len(tokens.prompt)
            reply_cut = len(fitted.chosen) + len(fitted.rejected) < len(tokens.chosen) + len(tokens.rejected)
            part = "prompt and reply" if prompt_cut and reply_cut else "prompt" if prompt_cut else "reply"
            account.cut.add(f"in the {part}, to fit {limit} tokens", origin)
        account.kept += 1
        return fitted

    def _with_settings(self, pair: Pair, remarks: Ledger) -> Pair:
        """Apply `as_chat` and `system_prompt`."""
        system = self.settings.system_prompt
        if isinstance(pair.prompt, str):
            if not self.settings.as_chat:
                if self.renderer.templated:
                    remarks.add("in plain text, so without the chat template; `as_chat` applies it", pair.origin)
                return replace(pair, prompt=f"{system}\n\n{pair.prompt}") if system else pair
            turns = transcript_turns(pair.prompt) or [{"role": "user", "content": pair.prompt.strip()}]
            chosen, rejected = (
                [{"role": "assistant", "content": str(r).strip()}] for r in (pair.chosen, pair.rejected)
            )
            pair = replace(pair, prompt=turns, chosen=chosen, rejected=rejected)
        messages = _messages(pair.prompt)
        if not self.renderer.templated:
            remarks.add("in the plain `User: … Assistant: …` form, for want of a chat template", pair.origin)
        if system and messages and messages[0]["role"] == "system":
            remarks.add("kept their own system message in place of `system_prompt`", pair.origin)
        elif system:
            pair = replace(pair, prompt=[{"role": "system", "content": system}, *messages])
        return pair

    def _tokenize(self, pairs: Sequence[Pair]) -> list[TokenPair | TemplateRefusedError]:
        texts: list[Rendered] = []
        refused: dict[int, TemplateRefusedError] = {}
        for index, pair in enumerate(pairs):
            try:
                texts += self._texts(pair)
            except TemplateRefusedError as error:
                refused[index] = error
        ids = iter(self.renderer.tokenize(texts))
        results: list[TokenPair | TemplateRefusedError] = []
        for index, pair in enumerate(pairs):
            try:
                results.append(refused.get(index) or self._split(pair, next(ids), next(ids), next(ids)))
            except TemplateRefusedError as error:
                results.append(error)
        return results

    def _texts(self, pair: Pair) -> list[Rendered]:
        """The prompt and the two sides. For a decoder, each side starts with the prompt."""
        if self.settings.seq2seq:
            parts = [pair.prompt, pair.chosen, pair.rejected]
            if not isinstance(pair.prompt, str):
                replies = ("\n\n".join(map(message_text, _messages(reply))) for reply in parts[1:])
                parts = [plain_form(pair.prompt, pair.tools, closed=False), *replies]
            return [self.renderer.render(part, pair, closed=True) for part in parts]
        prompt: Any = pair.prompt
        sides = [self.renderer.render(prompt + reply, pair, closed=True) for reply in (pair.chosen, pair.rejected)]
        return [self.renderer.render(prompt, pair, closed=False), *sides]

    def _split(self, pair: Pair, prompt: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> TokenPair:
        numbers = {key: value for key in NUMBER_COLUMNS if (value := getattr(pair, key)) is not None}
        several_roles = [
            not isinstance(reply, str) and any(message["role"] != "assistant" for message in reply)
            for reply in (pair.chosen, pair.rejected)
        ]
        if self.settings.seq2seq:
            if any(several_roles):
                raise TemplateRefusedError("a reply has user or tool turns, which an encoder-decoder cannot be given")
            return TokenPair(prompt, chosen, rejected, pair.origin, numbers)
        at = min(shared_length(prompt, chosen), shared_length(prompt, rejected))
        tokens = TokenPair(prompt[:at], chosen[at:], rejected[at:], pair.origin, numbers)
        if several_roles[0]:
            tokens.chosen_scored = self._assistant_mask(pair, _messages(pair.chosen), chosen)[at:]
        if several_roles[1]:
            tokens.rejected_scored = self._assistant_mask(pair, _messages(pair.rejected), rejected)[at:]
        return tokens

    def _assistant_mask(self, pair: Pair, reply: list[Message], ids: np.ndarray) -> np.ndarray:
        """Mark the reply's assistant turns in `ids`, by rendering the conversation up to each and through it."""
        mask, end = np.zeros(len(ids), dtype=bool), 0
        for index, message in enumerate(reply):
            if message["role"] != "assistant":
                continue
            before = [*_messages(pair.prompt), *reply[:index]]
            start = shared_length(self.renderer.ids(before, pair, closed=False), ids)
            if index and reply[index - 1]["role"] == "assistant":
                start = end
            elif index and start <= end:
                raise TemplateRefusedError("the chat template rewrites earlier turns, so the assistant's are not found")
            through = self.renderer.ids([*before, message], pair, closed=True)
            end = shared_length(through, ids)
            if self.renderer.templated and end < len(through):
                # The template writes a last turn differently (reasoning blocks), so look for its end-of-turn token.
                closers = through[np.isin(through, self._special_ids)][-1:]
                found = np.flatnonzero(np.isin(ids[start:], closers))
                end = start + int(found[0]) + 1 if len(found) else end
            mask[start:end] = True
        return mask

    def _fit(self, tokens: TokenPair, pair: Pair | None) -> TokenPair:
        if fits(tokens, self.settings):
            return tokens
        head = 0
        if pair and not isinstance(pair.prompt, str) and len(tokens.prompt) > prompt_room(tokens, self.settings):
            tokens, head = self._drop_old_turns(tokens, pair)
        return truncate(tokens, self.settings, self.frame, head)

    def _drop_old_turns(self, tokens: TokenPair, pair: Pair) -> tuple[TokenPair, int]:
        """Drop as few whole turns as will do. Also returns how many tokens precede the first user turn's words."""
        messages, room = _messages(pair.prompt), prompt_room(tokens, self.settings)
        asks = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asks:
            return tokens, 0
        system = [message for message in messages[: asks[0]] if message["role"] in ("system", "developer")]

        def with_prompt(prompt: list[Message]) -> TokenPair:
            (result,) = self._tokenize([replace(pair, prompt=prompt)])
            return result if isinstance(result, TokenPair) else tokens

        def short_enough(ask: int) -> bool:
            return len(with_prompt(system + messages[ask:]).prompt) <= room

        first = asks[bisect_left(asks, True, hi=len(asks) - 1, key=short_enough)]
        shorter = tokens if first == len(system) else with_prompt(system + messages[first:])
        if len(shorter.prompt) <= room:
            return shorter, 0
        wordless = with_prompt([*system, {"role": "user", "content": ""}])
        return shorter, shared_length(wordless.prompt, shorter.prompt)


def _messages(text: str | list[Message]) -> list[Message]:
    assert not isinstance(text, str)
    return text
