"""The hardware that a run is planned for."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from prefpad.errors import PrefPadError

GB = 10**9
USED_SHARE = (0.5, 0.15)  # of a card's peak rate, at best and at worst


class Card(NamedTuple):
    """The rates are its maker's figures for dense products, in TFLOPS."""

    memory: int  # in GB, as it is sold
    mebibytes: int  # what its driver reports
    half_rate: float
    fp32_rate: float
    multiprocessors: int
    bf16: bool = True  # and so FlashAttention, since both came with Ampere
    shares_host: bool = False


# Of cards with equal memory, the first is assumed.
CARDS = {
    "T4": Card(16, 15360, 65, 8.1, 40, bf16=False),
    "V100": Card(16, 16160, 125, 15.7, 80, bf16=False),
    "RTX4090": Card(24, 24564, 165, 83, 128),
    "RTX3090": Card(24, 24576, 71, 36, 82),
    "L4": Card(24, 23034, 121, 30, 58),
    "A10": Card(24, 23028, 125, 31, 72),
    "RTX5090": Card(32, 32607, 210, 105, 170),
    "V100-32": Card(32, 32510, 125, 15.7, 80, bf16=False),
    "A100": Card(40, 40960, 312, 19.5, 108),
    "L40S": Card(48, 46068, 362, 92, 142),
    "A6000": Card(48, 49140, 155, 39, 84),
    "H100": Card(80, 81559, 989, 67, 132),
    "A100-80": Card(80, 81920, 312, 19.5, 108),
    "GB10": Card(128, 114000, 125, 31, 48, shares_host=True),  # less what the system and the process need
    "H200": Card(141, 143771, 989, 67, 132),
    "B200": Card(180, 183359, 2250, 75, 148),
}


@dataclass(frozen=True)
class Hardware:
    """Memory is in GB for each GPU. Unless the card was `named`, it is a guess from that memory."""

    gpu_memory: float
    gpus: int
    host_memory: float
    card: str
    named: bool = False

    @property
    def alike(self) -> list[str]:
        """The cards that it may be."""
        sold_so = [name for name, card in CARDS.items() if card.memory == self.gpu_memory]
        return [name for name in sold_so if name == self.card or not self.named]

    @property
    def usable(self) -> int:
        """The bytes for tensors. CUDA and NCCL each take a GB. An unknown card has 10^9 bytes for each GB.

        >>> Hardware(20, 1, 40, "L4").usable, Hardware(20, 8, 40, "L4").usable, Hardware(80, 1, 160, "H100").usable
        (19000000000, 18000000000, 84520809984)
        """
        total = min((CARDS[name].mebibytes * 2**20 for name in self.alike), default=GB * self.gpu_memory)
        return round(total - GB * min(self.gpus, 2, self.gpu_memory / 10))


def find_card(name: str | None, gpu_memory: float | None) -> str:
    """The card with that name, as people or `nvidia-smi` write it, and the nearest memory.

    >>> find_card("A100", 80), find_card("NVIDIA A100-SXM4-80GB", None), find_card("rtx 4090", 16), find_card(None, 8)
    ('A100-80', 'A100-80', 'RTX4090', 'RTX4090')
    """
    if name is None:
        usual = {key: card for key, card in CARDS.items() if card.bf16 and not card.shares_host}
        matching = {key: card for key, card in CARDS.items() if card.memory == gpu_memory} or usual
    else:
        words = re.findall(r"RTX ?\d+|[A-Z0-9]+", name.upper())
        words = [word.replace(" ", "").removesuffix("GB") for word in words]
        matching = {key: card for key, card in CARDS.items() if key.partition("-")[0] in words}
        matching = {key: card for key, card in matching.items() if str(card.memory) in words} or matching
    if not matching:
        raise PrefPadError(f"The card {name!r} is unknown. Choose the nearest of {', '.join(CARDS)}.")
    return min(matching, key=lambda key: abs(matching[key].memory - (gpu_memory or 0)))
