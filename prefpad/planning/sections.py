"""A run's outlook in words and tables."""

from prefpad.data.counts import counted
from prefpad.planning.advice import Change
from prefpad.planning.cards import GB, USED_SHARE, Hardware
from prefpad.planning.outlook import Outlook
from prefpad.report.sections import Section

_STRATEGIES = {"single": "", "ddp": " with DDP", "fsdp": " with FSDP"}


def fit_section(found: Outlook, hardware: Hardware, change: Change | None) -> Section:
    where = _where(found.strategy, hardware.gpus, hardware.gpu_memory)
    notes = [f"It needs at least {_gb(found.needed)} GB on each, of the {_gb(found.usable)} that tensors can use."]
    if found.fits and found.needed > 0.95 * found.usable:
        notes.append("That is tight: fragmentation may still use up the rest.")
    if change:
        new = _where(change.strategy, change.gpus, change.gpu_memory)
        how = [f"add {' '.join(change.flags)}"] * bool(change.flags) + [f"run it on {new}"] * (new != where)
        notes.append(f"To make it fit, {', and '.join(how)}.")
    elif not found.fits:
        notes.append("No setting or card that was tried makes it fit. Take a smaller model.")
    return Section(f"This {found.recipe} run {'fits' if found.fits else 'does not fit'} {where}", notes=notes)


def plan_sections(found: Outlook, hardware: Hardware, change: Change | None) -> list[Section]:
    parts = [*found.memory._asdict().items(), ("peak", found.peak)]
    saved = f"{found.recomputed} of {found.layers} layers are recomputed, and {found.offloaded} offloaded to the host"
    passes = [
        f"A pass takes up to {found.pass_tokens:,} tokens, {found.layout}.",
        f"At the peak, {saved}.{' The MLPs and norms run in tiles.' * found.tiled}",
        f"The longest pair that fits has {found.longest_that_fits:,} tokens on each side, if half are the prompt and "
        f"each GPU has {hardware.host_memory:g} GB of host memory. The data's longest has {found.longest_in_data:,}.",
    ]
    if found.tower:
        passes.append(
            f"The vision tower is {found.tower}. The data's images are counted, but that longest pair has none."
        )
    fastest, slowest = (f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" for hours in found.hours)
    length = [
        f"{counted(found.steps, 'step')} compute {found.tokens:,} tokens, where TRL computes {found.trl_tokens:,}.",
        f"Estimate: {fastest} to {slowest} hours on {hardware.gpus} x {hardware.card}, assuming {USED_SHARE[1]:.0%} to "
        f"{USED_SHARE[0]:.0%} of its {found.tflops:g} TFLOPS in this precision. Evaluation and saving come on top.",
    ]
    if others := [name for name in hardware.alike if name != hardware.card]:
        length.append(f"Other cards have as much memory. For the {' or '.join(others)}, give --card.")
    return [
        fit_section(found, hardware, change),
        Section("Memory", ["on each GPU", "GB"], [[name, _gb(size)] for name, size in parts], range(1, 2)),
        Section("Passes", notes=passes),
        Section("Length", notes=length),
    ]


def _where(strategy: str, gpus: int, memory: float) -> str:
    return f"{counted(gpus, 'GPU')} of {memory:g} GB{_STRATEGIES[strategy]}"


def _gb(size: int) -> str:
    return f"{size / GB:,.1f}" if size >= GB else f"{size / GB:.2g}"
