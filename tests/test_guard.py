"""No command or recipe destroys what it reads, a model, the Hub's cache, or a file that prefpad did not write."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from peft import get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from prefpad.atomic import staged, writing_to
from prefpad.errors import PrefPadError
from prefpad.guard import LOCK, only_writer
from prefpad.recipes import dpo
from prefpad.recipes.earlier import check_earlier_run
from tests.encode.samples import write_rows
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import build, lora

CACHED = "hub/models--owner--name/snapshots/abc"


@pytest.fixture(autouse=True)
def files(saved, tmp_path, monkeypatch):
    """A base, its adapter, data with splits, and a cache laid out as the Hub's."""
    monkeypatch.chdir(tmp_path)
    saved("adapter", get_peft_model(AutoModelForCausalLM.from_pretrained(saved("base", tiny_model())), lora()))
    for name in ("data/train", "data/test", "eval/test"):
        write_rows(tmp_path / f"{name}.jsonl", text_pairs(4, seed=len(name)))
    shutil.copytree("base", "copy")
    shutil.copytree("base", blobs := tmp_path / "hub/models--owner--name/blobs")
    for folder, target in ((CACHED, blobs), ("linked", tmp_path / "copy")):
        os.makedirs(folder)
        for path in target.iterdir():
            Path(folder, path.name).symlink_to(path)
    Path("snapshot").symlink_to(CACHED)
    Path("soft.jsonl").symlink_to("data/test.jsonl")
    Path("hard.jsonl").hardlink_to("data/train.jsonl")
    Path("mine.jsonl").write_text('{"note": "mine"}\n')


def contents(folder="."):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def train(*flags, model="base"):
    given = ["--model_name_or_path", model, "--dataset_name", "data/train.jsonl", "--output_dir", "out", *flags]
    dpo.main(["--max_steps", "1", "--use_cpu", "--bf16", "false", "--validation_pairs", "0", *given])


@contextmanager
def disk_with_room_for(size):
    """The system refuses to let a file grow past the limit, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_an_output_that_would_destroy_something_is_refused(prefpad):
    cases = {
        "is also the input": [
            *(f"convert data -o {name}.jsonl" for name in ("data/test", "data/train", "soft", "hard")),
            "convert data/*.jsonl -o data/test.jsonl",
            "convert data --exclude-prompts eval -o eval/test.jsonl",
            "inspect data --html data/test.jsonl",
            "score data --model base -o soft.jsonl",
        ],
        "is not a file that prefpad wrote": [
            "convert data -o mine.jsonl",
            "inspect data --model base --html base/chat_template.jinja",
            "score data --model adapter -o base/config.json",
            "score data --model base --html base/model.safetensors",
        ],
        "in the Hub's cache": [
            f"merge adapter -o {CACHED} --overwrite",
            "merge adapter -o snapshot --overwrite",
            "convert data -o snapshot/config.json",
            "prepare data --model base -o snapshot/new",
        ],
        "holds the model": [
            "merge adapter --model copy -o base --overwrite",
            "merge adapter --model linked -o copy --overwrite",
        ],
        "both name": ["score data --model base -o a.jsonl --html data/../a.jsonl"],
    }
    before = contents()
    for message, commands in cases.items():
        for command in commands:
            status, _, err = prefpad(*command.split())
            assert (status, message in err) == (1, True), (command, err)
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    ["convert data -o data/a.jsonl", "inspect data --html data/a.html", "score data --model base -o base/a.jsonl"],
)
def test_a_command_replaces_its_own_output_and_keeps_one_that_it_has_no_note_of(prefpad, private_cache, command):
    output = Path(command.split()[-1])
    assert [prefpad(*command.split())[0] for _ in range(2)] == [0, 0]
    assert not list(output.parent.glob("*.bak*"))
    shutil.rmtree(private_cache)  # as if an earlier release had written it
    earlier = output.read_bytes()
    assert prefpad(*command.split())[0] == 0
    assert output.with_name(f"{output.name}.bak1").read_bytes() == earlier


def test_an_output_that_was_edited_since_is_kept(prefpad, notices):
    prefpad("convert", "data", "-o", "a.jsonl")
    edited = write_rows(Path("a.jsonl"), text_pairs(1)).read_bytes()
    assert prefpad("convert", "data", "-o", "a.jsonl")[0] == 0
    assert Path("a.jsonl.bak1").read_bytes() == edited and "kept as a.jsonl.bak1" in notices()


def test_a_merge_replaces_only_a_models_files(prefpad):
    os.mkdir("notes")
    for name in ("copy/vocab.txt", "copy/added_tokens.json", "notes/config.json", "notes/added_tokens.json"):
        Path(name).write_text("{}")
    assert [prefpad("merge", "adapter", "-o", name, "--overwrite")[0] for name in ("copy", "notes")] == [0, 0]
    assert not Path("copy/added_tokens.json").exists()
    for name in ("copy/vocab.txt", "notes/config.json.bak1", "notes/added_tokens.json"):
        assert Path(name).read_text() == "{}"


def test_a_recipe_keeps_a_finished_run_and_the_users_readme(notices, capsys):
    os.mkdir("out")
    Path("out/README.md").write_text("mine")
    train("--use_peft")
    first = Path("out/adapter_model.safetensors").read_bytes()
    assert "finished run" not in notices()
    with disk_with_room_for(20_000), pytest.raises(SystemExit):
        before = contents("out")
        train("--save_strategy", "no")
    assert "Cannot write out" in capsys.readouterr().err
    assert "<b>step 1 of 1</b>failed" in Path("out/report.html").read_text()
    after = contents("out") | contents("out/_earlier-report")
    assert {name: held for name, held in after.items() if "_earlier-report" not in name} == before
    train()
    assert "that moves to out/_earlier-1" in notices() and "earlier run's checkpoints" in notices()
    assert Path("out/_earlier-1/adapter_model.safetensors").read_bytes() == first
    assert Path("out/_earlier-1/checkpoint-1/adapter_model.safetensors").read_bytes() == first
    assert not Path("out/adapter_config.json").exists()  # which transformers would load in place of the new model
    assert [path.read_text() for path in Path("out").glob("*.bak*")] == ["mine"]


def test_a_second_merge_on_one_output_is_refused(prefpad, mocker):
    save = PreTrainedTokenizerBase.save_pretrained
    second = []

    def merge_meanwhile(*args, **kwargs):
        command = [sys.executable, "-m", "prefpad", "merge", "adapter", "-o", "new/merged", "--overwrite"]
        second.append(subprocess.run(command, capture_output=True, text=True))
        return save(*args, **kwargs)

    mocker.patch.object(PreTrainedTokenizerBase, "save_pretrained", merge_meanwhile)
    assert prefpad("merge", "adapter", "-o", "new/merged")[0] == 0
    assert (second[0].returncode, "Another run is writing new/merged" in second[0].stderr) == (1, True)
    assert "model.safetensors" in os.listdir("new/merged") and LOCK not in os.listdir("new/merged")


def test_a_recipe_is_refused_a_folder_in_use_and_moves_nothing_there(capsys):
    os.mkdir("out")
    Path("out/README.md").write_text("mine")
    with only_writer(Path("out")), pytest.raises(SystemExit):
        train()
    assert "Another run is writing out" in capsys.readouterr().err and contents("out") == {"README.md": b"mine"}


def test_a_lock_leaves_no_trace_and_a_file_system_without_locks_stops_nothing(mocker, notices):
    before = contents()
    mocker.patch.object(FileLock, "acquire", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with only_writer(Path("new/folder")):
        assert Path("new/folder").is_dir()
    assert "has no locks" in notices() and contents() == before


def test_a_job_that_could_not_be_resumed_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("PREFPAD_JOB_DIR", ".")
    with pytest.raises(SystemExit):
        train("--save_only_model")
    assert "a requeued job would lose its optimizer's state" in capsys.readouterr().err


def test_a_finished_run_moves_before_a_pushed_checkpoint_can_replace_it():
    (trainer := build("out")).save_model()
    first, trainer.args.push_to_hub = contents("out"), True
    check_earlier_run(trainer)
    assert contents("out/_earlier-1") == first and os.listdir("out") == ["_earlier-1"]


@pytest.mark.parametrize(
    ("model", "output", "message"),
    [
        ("adapter", "adapter", "holds the model"),
        ("adapter", "base", "holds the model"),
        ("base", "copy", "no trainer saved"),
        ("base", "snapshot", "Hub's cache"),
        ("checkpoint-1", ".", "could replace its model"),
    ],
)
def test_a_recipe_does_not_save_over_a_model(capsys, model, output, message):
    shutil.copytree("base", "checkpoint-1")
    before = contents()
    with pytest.raises(SystemExit):
        train("--output_dir", output, model=model)
    assert message in capsys.readouterr().err and contents() == before


@pytest.mark.parametrize(
    "command",
    ["convert data -o a.parquet", "score data --model base -o a.jsonl", "merge adapter -o copy --overwrite"],
)
def test_a_full_disk_leaves_the_old_output(prefpad, command):
    assert prefpad(*command.split())[0] == 0
    before = contents()
    with disk_with_room_for(5000 if "merge" in command else 200):
        status, _, err = prefpad(*command.split())
    assert (status, "Cannot write" in err, contents()) == (1, True, before)


def test_a_full_disk_under_a_tokenizer_is_explained(tokenizer):
    with disk_with_room_for(5000), pytest.raises(PrefPadError, match="Cannot write"), writing_to(Path("new")):
        tokenizer.save_pretrained("new")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_explained(prefpad, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, err = prefpad("score", "data", "--model", "base")
    assert (status, "Cannot write the output: No space" in err) == (1, True)


def test_a_signal_during_a_merge_leaves_the_old_model(prefpad, mocker):
    before = contents()
    mocker.patch.object(
        PreTrainedTokenizerBase, "save_pretrained", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    status, _, err = prefpad("merge", "adapter", "-o", "copy", "--overwrite")
    assert (status, "Stopped by SIGTERM" in err, contents()) == (1, True, before)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_among_the_renames_waits_for_the_last(monkeypatch):
    monkeypatch.setattr(Path, "replace", lambda *paths: (os.replace(*paths), signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(PrefPadError, match="SIGTERM"), staged(Path("new"), ".partial") as stage:
        for name in "ab":
            (stage / name).write_text(name)
    assert contents("new") == {"a": b"a", "b": b"b"}


def test_a_signal_to_a_process_that_reads_a_pipe_leaves_no_copy_of_it(tmp_path):
    os.mkdir("tmp")
    before, command = contents(), [sys.executable, "-m", "prefpad", "convert", "-", "-o", "a.jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path / "tmp")}, **pipes) as process:
        process.stdin.write(b"\n" * (1 << 21))  # more than a pipe holds, so the process has begun to copy it
        process.terminate()
        err = process.communicate()[1]
    assert (process.returncode, b"Stopped by SIGTERM" in err, contents()) == (1, True, before)
