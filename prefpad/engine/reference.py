"""A reference model's scores. Each sequence's are kept in host memory for as long as they would come out the same."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import compress

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from prefpad import ranks
from prefpad.engine.passes import Pass, Scores, random_state, upload
from prefpad.engine.runner import Runner
from prefpad.models.weights import weights_stamp
from prefpad.notices import say
from prefpad.packing.sequences import Sequences

_MOST_BYTES = 1 << 30
_ENTRY_BYTES = 250  # Python's overhead for each stored sequence, beside 4 bytes for each scored token
_SPOT_CHECK_EVERY = 16  # one in this many steps that reuse scores checks a stored example


class Reference:
    def __init__(
        self,
        runner: Runner,
        adapter: str | None = None,
        selected: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """A PEFT model acts as the reference inside `selected`. It is then its base, with `adapter` if one is named."""
        self.runner, self.adapter, self.selected = runner, adapter, selected
        self._known: dict[int, np.ndarray] = {}
        self._unshared: list[int] = []
        self._arriving: list[tuple[Sequences, Tensor, torch.cuda.Event | None]] = []
        self._bytes = self._reuses = 0
        self._stamp: Hashable = None
        self._say_once = cache(say)

    @contextmanager
    def scoring(self, passes: list[Pass], *, remember: bool) -> Iterator[Callable[[Pass], Scores]]:
        """Yields a function that scores each of these passes. The ranks of a sharded model must give equally many."""
        self._store_arrived()
        reusable = [work for work in passes if len(self._missing(work)) < len(work.sequences.examples)]
        changed = (remember or bool(reusable)) and self._weights_changed()
        changed, reusing = ranks.gather([changed, bool(reusable)]).max(axis=0).tolist()
        self._reuses += reusing
        if changed or (reusing and self._reuses % _SPOT_CHECK_EVERY == 0 and self._is_stale([*reusable, *passes][0])):
            what = "weights" if changed else "scores"
            self._say_once(f"The reference's {what} have changed, so it is scored anew, as at each later change.")
            self.forget()
        needed = [bool(self._missing(work)) for work in passes]
        if self.runner.sharded:  # a rank that knows all of its own scores must still take part in the pass
            needed = ranks.gather(needed).max(axis=0).tolist()
        running = list(compress(passes, needed))

        def run(work: Pass) -> Scores:
            if work in running:
                return self._compute(work, self._missing(work) or [0], remember)
            return Scores(*upload(self.runner.scorer.device, self._recall(work.sequences)))

        with torch.no_grad(), self.selected() if running else nullcontext():
            yield run

    def forget(self) -> None:
        self._known = {}
        self._unshared = []
        self._arriving = []
        self._bytes = 0

    def share(self) -> None:
        """Send this rank's new scores to the others, because the next epoch may give them its sequences."""
        if ranks.several():
            self._store_arrived()
            for learnt in gather_object([{key: self._known[key] for key in self._unshared}]):
                for key, values in learnt.items():
                    self._keep(key, values)
        self._unshared = []

    def _compute(self, work: Pass, examples: list[int], remember: bool) -> Scores:
        whole, device = work.sequences, self.runner.scorer.device
        part = work if len(examples) == len(whole.examples) else Pass(whole.take(examples), work.multiple)
        generators = remember and random_state(device)
        values = self.runner.run(part).values
        if remember and generators != random_state(device):
            self._say_once("The reference draws random numbers in training, as dropout does, so it runs in each epoch.")
        elif remember and self._has_room():
            copy, event = values.to("cpu", non_blocking=device.type == "cuda"), None
            if device.type == "cuda":  # the copy is read in the next step, so the host need not wait for it now
                event = torch.cuda.current_stream(device).record_event()
            self._arriving.append((part.sequences, copy, event))
        if part is work:
            return Scores(values)
        known, rows = upload(device, self._recall(whole), np.array(whole.rows_of(examples)))
        return Scores(known.index_copy(0, rows, values))

    def _is_stale(self, work: Pass) -> bool:
        """Scores one known example again. That catches a change that no weight shows, such as a new hook."""
        known = sorted(set(range(len(work.sequences.examples))) - set(self._missing(work)))
        sample = work.sequences.take(known[:1] or [0])
        with torch.no_grad(), self.selected():
            gaps = self.runner.run(Pass(sample, work.multiple)).values.cpu().numpy() - self._recall(sample)
        allowed = 4 * self.runner.rounding * sum(len(row.targets) for row in sample.rows)
        return not ranks.everywhere(not known or np.abs(gaps).sum() <= allowed)

    def _weights_changed(self) -> bool:
        before, self._stamp = self._stamp, weights_stamp(self.runner.scorer.model, self.adapter)
        return before is not None and before != self._stamp

    def _missing(self, work: Pass) -> list[int]:
        rows, examples = work.sequences.rows, work.sequences.examples
        return [n for n, example in enumerate(examples) if any(rows[r].key not in self._known for r in example.rows)]

    def _recall(self, sequences: Sequences) -> np.ndarray:
        values = np.zeros((len(sequences.rows), sequences.width - 1), dtype=np.float32)
        for scores, row in zip(values, sequences.rows, strict=True):
            scores[row.columns] = self._known.get(row.key, 0)
        return values

    def _store_arrived(self) -> None:
        """Store the scores that were on their way to the host."""
        for sequences, values, event in self._arriving:
            if event is not None:
                event.synchronize()
            for scores, row in zip(values.numpy(), sequences.rows, strict=True):
                if np.isfinite(own := scores[row.columns]).all() and self._keep(row.key, own):
                    self._unshared.append(row.key)
        self._arriving = []

    def _keep(self, key: int, values: np.ndarray) -> bool:
        if key in self._known or not self._has_room():
            return False
        self._known[key] = values
        self._bytes += values.nbytes + _ENTRY_BYTES
        return True

    def _has_room(self) -> bool:
        if self._bytes >= _MOST_BYTES:
            self._say_once("The reference's scores have filled 1 GiB of host memory, so further ones are not kept.")
        return self._bytes < _MOST_BYTES
