"""A reference model's scores. Each sequence's are kept in host memory for as long as they would come out the same."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import compress

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from prefpad import ranks
from prefpad.core.groups import Sample
from prefpad.engine.passes import Pass, RandomState, Scores, upload
from prefpad.engine.runner import Runner
from prefpad.models.weights import weights_stamp
from prefpad.notices import say

_MOST_BYTES = 1 << 30
_ENTRY_BYTES = 250  # Python's overhead for each stored sequence, beside 4 bytes for each scored token
_SPOT_CHECK_EVERY = 16  # one in this many steps that reuse scores checks a stored sample


class Reference:
    def __init__(
        self,
        runner: Runner,
        adapter: str | None = None,
        selected: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """A PEFT model acts as the reference inside `selected`. It is then its base, with `adapter` if one is named."""
        self.runner = runner
        self.adapter = adapter
        self.selected = selected
        self._known: dict[int, np.ndarray] = {}
        self._unshared: list[int] = []
        self._arriving: list[tuple[Sequence[Sample], Tensor, torch.cuda.Event | None]] = []
        self._bytes = self._reuses = 0
        self._stamp: Hashable = None
        self._say_once = cache(say)

    @contextmanager
    def scoring(self, passes: list[Pass], *, remember: bool) -> Iterator[Callable[[Pass], Scores]]:
        """Yields a function that scores each of these passes. The ranks of a sharded model must give equally many."""
        self._store_arrived()
        reusable = [work for work in passes if not self._missing(work).all()]
        changed = (remember or bool(reusable)) and self._weights_changed()
        changed, reusing = ranks.gather([changed, bool(reusable)]).max(axis=0).tolist()
        self._reuses += reusing
        if changed or (reusing and self._reuses % _SPOT_CHECK_EVERY == 0 and self._is_stale([*reusable, *passes][0])):
            what = "weights" if changed else "scores"
            self._say_once(f"The reference's {what} have changed, so it is scored anew, as at each later change.")
            self.forget()
        needed = [self._missing(work).any() for work in passes]
        if self.runner.sharded:  # a rank that knows all of its own scores must still take part in the pass
            needed = ranks.gather(needed).max(axis=0).tolist()
        running = list(compress(passes, needed))

        def run(work: Pass) -> Scores:
            if work in running:
                return self._compute(work, remember)
            return Scores(*upload(self.runner.scorer.device, self._recall(work.samples)))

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

    def _compute(self, work: Pass, remember: bool) -> Scores:
        """Runs the samples that are missing, or the first if this rank must take part with none missing."""
        device = self.runner.scorer.device
        wanted = self._missing(work)
        wanted[0] |= not wanted.any()
        part = work if wanted.all() else Pass.of(list(compress(work.samples, wanted)), work.multiple)
        generators = remember and RandomState.of(device)
        values = self.runner.run(part).values
        if remember and generators != RandomState.of(device):
            self._say_once("The reference draws random numbers in training, as dropout does, so it runs in each epoch.")
        elif remember and self._has_room():
            copy = values.to("cpu", non_blocking=device.type == "cuda")
            # The copy is read in the next step, so the host need not wait for it now.
            event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
            self._arriving.append((part.samples, copy, event))
        if part is work:
            return Scores(values)
        computed = np.repeat(wanted, [len(sample.targets) for sample in work.samples])
        known, places = upload(device, self._recall(work.samples), np.flatnonzero(computed))
        return Scores(known.index_copy(0, places, values))

    def _is_stale(self, work: Pass) -> bool:
        """Scores one known sample again. That catches a change that no weight shows, such as a new hook."""
        known = list(compress(work.samples, ~self._missing(work)))
        samples = (known or work.samples)[:1]
        with torch.no_grad(), self.selected():
            gaps = self.runner.run(Pass.of(samples, work.multiple)).values.cpu().numpy() - self._recall(samples)
        return not ranks.everywhere(not known or np.abs(gaps).sum() <= 4 * self.runner.rounding * len(gaps))

    def _weights_changed(self) -> bool:
        before = self._stamp
        self._stamp = weights_stamp(self.runner.scorer.model, self.adapter)
        return before is not None and before != self._stamp

    def _missing(self, work: Pass) -> np.ndarray:
        return np.array([sample.key not in self._known for sample in work.samples])

    def _recall(self, samples: Sequence[Sample]) -> np.ndarray:
        known = [self._known.get(sample.key, np.zeros(len(sample.targets))) for sample in samples]
        return np.concatenate(known, dtype=np.float32)

    def _store_arrived(self) -> None:
        """Store the scores that were on their way to the host."""
        for samples, values, event in self._arriving:
            if event is not None:
                event.synchronize()
            for sample, own in zip(samples, values.split([len(sample.targets) for sample in samples]), strict=True):
                if own.isfinite().all() and self._keep(sample.key, own.numpy().copy()):
                    self._unshared.append(sample.key)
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
