"""Draws the plots for the manual from the JSON files in a folder.

python benchmarks/plots.py FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from prefpad.atomic import atomic_path

COLOURS = {
    "TRL default": "#b5b9c0",
    "TRL at its best": "#7d838d",
    "prefpad, no spare memory": "#a9c8ec",
    "prefpad": "#1763c0",
    "prefpad, later epoch": "#0c3c78",
}


def draw_all(folder: Path) -> None:
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("throughput-*.json"))]
    if reports := [report for report in reports if report["dtype"] == reports[-1]["dtype"]]:
        _save(throughput(reports), folder / "throughput.png")
    if (folder / "shapes.json").exists():
        _save(shapes(json.loads((folder / "shapes.json").read_text())), folder / "shapes.png")
    if (folder / "group-curves.json").exists():
        _save(group_curves(json.loads((folder / "group-curves.json").read_text())), folder / "group-curves.png")
    if (folder / "same-training.json").exists():
        _save(same_training(json.loads((folder / "same-training.json").read_text())), folder / "same-training.png")


def throughput(reports: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 0.9 + 1.15 * len(reports)), layout="constrained")
    grid = figure.subplots(len(reports), 2, sharex="col", squeeze=False, width_ratios=[3, 2])
    for (speed, memory), report in zip(grid, reports, strict=True):
        sides = {name: side for name, side in report["sides"].items() if name in COLOURS}
        colours = [COLOURS[name] for name in sides]
        _bars(speed, {name: side["speed_to_default"] for name, side in sides.items()}, colours, "{:.1f}×")
        _bars(memory, {name: side["memory_to_default"] for name, side in sides.items()}, colours, "{:.2f}")
        memory.set_yticks([])
        task = {"reward": "Reward model", "simpo": "SimPO"}.get(report["task"], report["task"].upper())
        title = f"{task}, {_model(report)}, {report['data']}{', grouped by prompt' if report['grouped'] else ''}"
        speed.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
    grid[-1][0].set_xlabel("pairs a second ÷ TRL default")
    grid[-1][1].set_xlabel("peak memory ÷ TRL default")
    figure.suptitle(_caption(reports[0], "LoRA"), fontsize=9, color="#555")
    return figure


def shapes(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col")
    for (speed, memory), (setting, study) in zip(grid, report["settings"].items(), strict=True):
        for axes, key, form in ((speed, "pairs_per_second", "{:.2f}"), (memory, "peak_mib", "{:.0f}")):
            _bars(axes, {size: run[key] for size, run in study["multiples"].items()}, COLOURS["prefpad"], form)
        speed.set_title(f"{setting}, {_model(study)}", loc="left", fontsize=10, fontweight="bold")
    grid[-1][0].set_xlabel("pairs a second")
    grid[-1][1].set_xlabel("peak memory, MiB")
    figure.suptitle(_caption(report, "Packed DPO, LoRA"), fontsize=9, color="#555")
    return figure


def same_training(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    styles: dict[str, dict[str, Any]] = {
        "TRL": {"color": COLOURS["TRL default"], "linewidth": 6},
        "prefpad": {"color": COLOURS["prefpad"], "linewidth": 1.5, "marker": "o", "markersize": 3.5},
    }
    for row, key in zip(grid, ("loss", "accuracy"), strict=True):
        row[0].set_ylabel(f"held-out {key}")
        for name, curve in report["sides"].items():
            first = 1 if key == "accuracy" else 0  # before the first step every pair is a tie
            for axes, along in zip(row, (curve["step"], [seconds / 60 for seconds in curve["seconds"]]), strict=True):
                axes.plot(along[first:], curve[key][first:], label=name, **styles[name])
                axes.spines[["top", "right"]].set_visible(False)
    grid[1][0].yaxis.set_major_formatter("{x:.0%}")
    grid[0][0].legend(frameon=False)
    grid[1][0].set_xlabel("optimizer steps")
    grid[1][1].set_xlabel("minutes of training")
    subject = (
        f"DPO on {report['pairs']:,} pairs of {report['data']}, {report['held_out']} held out\n{_model(report)}, LoRA"
    )
    figure.suptitle(_setting(report, subject), fontsize=9, color="#555", parse_math=False)
    return figure


def group_curves(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    colours = (COLOURS["TRL at its best"], COLOURS["prefpad"])
    for (name, curve), colour in zip(report["sides"].items(), colours, strict=True):
        minutes = [seconds / 60 for seconds in curve["seconds"]]
        axes.plot(minutes, curve["accuracy"], label=f"by {name}", color=colour, marker="o", markersize=4)
    axes.set(xlabel="minutes of training", ylabel="held-out accuracy", xlim=(0, None))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    machine = report["machine"]
    figure.suptitle(
        f"A reward model on {report['pairs']:,} pairs of {report['data']}, {report['held_out']} held out\n"
        f"{report['layers']} layers of {_model(report)}, LoRA, {machine['gpu'] or machine['cpu']}",
        fontsize=9,
        color="#555",
        parse_math=False,
    )
    return figure


def _bars(axes: Any, spreads: dict[str, dict[str, float]], colours: Any, form: str) -> None:
    axes.barh(list(spreads), [spread["median"] for spread in spreads.values()], color=colours, height=0.7)
    for row, spread in enumerate(spreads.values()):
        axes.plot([spread["min"], spread["max"]], [row, row], color="#222", linewidth=1)
        axes.annotate(
            form.format(spread["median"]), (spread["max"], row), (4, 0), textcoords="offset points", va="center"
        )
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.spines[["top", "right"]].set_visible(False)


def _model(report: dict[str, Any]) -> str:
    name = report["model"].rpartition("/")[2]
    size = report.get("random_weights")
    return name if size is None else "random " + {"own": name, "1b": "Llama 1B", "8b": "Llama 8B"}.get(size, size)


def _caption(report: dict[str, Any], subject: str) -> str:
    return f"{_setting(report, subject)}. Bars: median. Lines: range."


def _setting(report: dict[str, Any], subject: str) -> str:
    machine = report["machine"]
    where = machine["gpu"] or f"{machine['cores']} CPU cores ({machine['cpu']})"
    step = f"batch {report['batch_size']} × accumulation {report.get('accumulation', 1)}"
    return f"{subject}, {report['dtype']}, {step}, {where}"


def _save(figure: Figure, target: Path) -> None:
    with atomic_path(target) as path:
        figure.savefig(path, format="png", dpi=110)


if __name__ == "__main__":
    draw_all(Path(sys.argv[1]))
