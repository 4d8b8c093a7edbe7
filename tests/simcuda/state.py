"""What kind of card is simulated, and what it has done. Importing this loads the C++ part."""

import os
from collections import Counter
from dataclasses import dataclass

from tests.simcuda.extension import load

native = load()

MEMORY = int(float(os.environ.get("SIM_MEMORY_GIB", "4")) * 2**30)
MULTIPROCESSORS = 132  # an H100's
_VISIBLE = int(os.environ.get("SIM_DEVICES", "1"))
CARDS = max(_VISIBLE, 2)  # autograd starts a thread for each device only once, so a spare card is there from the start


@dataclass
class State:
    """A test may change how many `devices` are visible, their compute `capability`, and whether Triton works."""

    devices: int
    capability: tuple[int, ...]
    triton_launches: bool = True
    page_cache: int | None = None  # None unless the card shares the host's memory

    def share_host_memory(self, page_cache: int | None) -> None:
        """As on a GB10, pinned memory is then the card's, and the card counts the host's page cache as used."""
        self.page_cache = page_cache
        native.charge_pinned_memory(page_cache is not None)

    def syncs(self) -> Counter[str]:
        """How often the host has waited for a device, by operator."""
        return Counter(native.syncs())

    def launches(self) -> Counter[str]:
        return Counter(native.launches())

    def blocks_at_peak(self) -> Counter[tuple[str, int]]:
        """How many blocks were alive at the current device's peak, by the operator that made them and their size."""
        return Counter(native.blocks_at_peak(-1))


state = State(_VISIBLE, tuple(map(int, os.environ.get("SIM_CAPABILITY", "9.0").split("."))))
