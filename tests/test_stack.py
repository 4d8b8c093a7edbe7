"""The ranges that prefpad declares, and what it says outside the versions that it was tested with."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from prefpad import PrefPadError, stack

ROOT = Path(__file__).resolve().parents[1]
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
RANGES = {found.name: found.specifier for found in map(Requirement, DECLARED)}
HAS_TRAINERS = stack.release("trl") >= stack.TRL_FOR_TRAINERS


def pins(path):
    lines = (line.lower().partition("==") for line in path.read_text().splitlines())
    return {name.replace("_", "-"): Version(pin) for name, _, pin in lines if pin}


@pytest.mark.parametrize("path", [ROOT / "constraints.txt", *(ROOT / "stacks").glob("[!n]*.txt")], ids=lambda p: p.stem)
def test_the_ranges_admit_each_stack(path):
    ours = {name: pin for name, pin in pins(path).items() if name in RANGES}
    assert "trl" in ours
    assert {name: pin for name, pin in ours.items() if pin not in RANGES[name]} == {}


def test_each_floor_is_tested_and_nothing_is_capped():
    oldest = pins(ROOT / "stacks/oldest.txt")
    assert oldest["trl"].release[:2] == stack.TRL_FOR_TRAINERS
    oldest["trl"] = pins(ROOT / "stacks/oldest-collator.txt")["trl"]
    assert {name: [(s.operator, Version(s.version)) for s in found] for name, found in RANGES.items()} == {
        name: [(">=", pin)] for name, pin in oldest.items()
    }
    assert "1.0.0" not in RANGES["trl"]


def test_a_newer_stack_is_named_once(mocker, notices):
    installed = {"trl": "1.99.0.dev0", "torch": "2.11.0+cu130"}
    mocker.patch.object(stack, "version", lambda name: installed.get(name, "0.1"))
    stack.warn_of_untested.cache_clear()
    stack.warn_of_untested()
    stack.warn_of_untested()
    assert notices().count("trl 1.99.0.dev0 (tested up to 1.21)") == 1
    assert "torch" not in notices()


@pytest.mark.parametrize("installed", ["1.9.0", "1.14.2"])
def test_an_older_trl_is_refused_with_the_cure(mocker, installed):
    mocker.patch.object(stack, "version", return_value=installed)
    with pytest.raises(PrefPadError, match=f"need TRL 1.15 or later.* {installed} is installed.*pip install"):
        stack.require_trainers()


@pytest.mark.skipif(not HAS_TRAINERS, reason="needs the trainers")
def test_an_older_accelerate_trains_in_one_process_and_is_refused_for_several(tmp_path, mocker):
    from tests.trainers.twins import build

    mocker.patch.object(
        stack, "version", lambda name, real=stack.version: "1.15.0" if name == "accelerate" else real(name)
    )
    args = build(tmp_path).args
    mocker.patch.object(type(args), "world_size", 2)
    with pytest.raises(PrefPadError, match=r"needs accelerate 1\.16 or later, and 1\.15\.0 is installed"):
        build(tmp_path)


@pytest.mark.skipif(HAS_TRAINERS, reason="needs a TRL before 1.15")
def test_on_an_older_trl_the_trainers_and_recipes_say_so():
    with pytest.raises(PrefPadError, match="need TRL"):
        from prefpad import PrefPadDPOTrainer  # noqa: F401
    done = subprocess.run([sys.executable, ROOT / "recipes/dpo.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition(" 1.15")[0]) == (
        1,
        "prefpad: error: prefpad's trainers and recipes need TRL",
    )


@pytest.mark.skipif(not HAS_TRAINERS, reason="needs the trainers")
@pytest.mark.parametrize("subclassed", [False, True])
def test_training_on_a_cpu_never_needs_trls_kernel(tmp_path, mocker, subclassed):
    from tests.trainers.twins import build, logged, lora

    def subclass(parent):
        return type(
            "Own", (parent,), {"compute_loss": lambda self, *args, **kw: parent.compute_loss(self, *args, **kw)}
        )

    mocker.patch("trl.trainer.utils._ChunkedLogProbFunction", None)
    trainer = build(tmp_path, subclass=subclass if subclassed else None, with_={"peft_config": lora()}, max_steps=2)
    trainer.train()
    trainer.save_model()
    trainer.end()
    assert logged(trainer)[1] < logged(trainer)[0]
