"""A run destroys nothing of another run in its folder, and a resumed one goes on from the right place."""

import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from prefpad import PrefPadError
from prefpad.guard import LOCK, only_writer
from tests.tiny import text_pairs, tiny_model
from tests.trainers.test_resume import BEST, BEST_STEP, SAVING, Watch, assert_same
from tests.trainers.twins import After, build, logged

ROWS = text_pairs(8)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def trainer_in(folder, steps, **settings):
    return build(folder, rows=ROWS, max_steps=steps, **(SAVING | settings))


def test_a_new_run_keeps_the_checkpoints_that_it_finds_and_they_still_resume(tmp_path, notices):
    first = trainer_in(tmp_path, 2)
    first.train()
    before = [files_in(tmp_path / name) for name in ("checkpoint-1", "checkpoint-2")]
    trainer_in(tmp_path, 2, save_total_limit=1, seed=1).train()
    assert "has an earlier run's checkpoints" in notices()
    assert names_in(tmp_path) == ["_earlier-1", "checkpoint-2"]
    assert [files_in(path) for path in sorted((tmp_path / "_earlier-1").iterdir())] == before

    second = files_in(tmp_path / "checkpoint-2")
    resumed = trainer_in(tmp_path, 2, save_total_limit=1)
    resumed.train(str(tmp_path / "_earlier-1/checkpoint-1"))
    assert_same(resumed.model.state_dict(), first.model.state_dict())
    assert files_in(tmp_path / "_earlier-2/checkpoint-2") == second


def test_a_run_that_saves_nothing_moves_nothing(tmp_path):
    trainer_in(tmp_path, 1).train()
    before = files_in(tmp_path)
    trainer_in(tmp_path, 1, save_strategy="no").train()
    assert files_in(tmp_path) == before


def test_going_on_from_an_early_checkpoint_keeps_the_later_ones(tmp_path):
    trainer_in(tmp_path, 3).train()
    later = files_in(tmp_path / "checkpoint-2")
    trainer_in(tmp_path, 2, beta=0.5).train(str(tmp_path / "checkpoint-1"))
    assert names_in(tmp_path) == ["_earlier-1", "checkpoint-1", "checkpoint-2"]
    assert names_in(tmp_path / "_earlier-1") == ["checkpoint-2", "checkpoint-3"]
    assert files_in(tmp_path / "_earlier-1/checkpoint-2") == later


def test_a_checkpoint_at_the_last_step_is_not_trained_further(tmp_path):
    whole = trainer_in(tmp_path, 1)
    whole.train()
    resumed = trainer_in(tmp_path, 1)
    assert resumed.train(True).global_step == 1
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_the_best_checkpoint_is_found_after_a_move_and_is_missed_if_it_is_gone(tmp_path):
    def trainer(folder, watch):
        given = {"callbacks": [watch], "eval_dataset": Dataset.from_list(ROWS[:1])}
        return trainer_in(folder, 4, with_=given, **BEST)

    whole = Watch()
    trainer(tmp_path / "old", whole).train()
    moved = (tmp_path / "old").rename(tmp_path / "new")
    resumed = trainer(moved, Watch())
    resumed.train(True)
    assert_same(resumed.model.state_dict(), whole.weights[BEST_STEP])
    shutil.rmtree(moved / f"checkpoint-{BEST_STEP}")
    with pytest.raises(PrefPadError, match="The best step so far is 2, and its checkpoint is gone"):
        resumed.train(True)


def test_a_full_run_does_not_resume_against_its_own_checkpoint_as_the_reference(tmp_path, saved):
    trainer_in(tmp_path / "out", 1, with_={"model": str(saved("base", tiny_model()))}).train()
    with pytest.raises(PrefPadError, match=r"against the reference .*base, and this run's, .*checkpoint-1, has other"):
        trainer_in(tmp_path / "out", 2, with_={"model": str(tmp_path / "out/checkpoint-1")}).train(True)


def test_a_second_training_in_one_folder_is_refused(tmp_path):
    second = trainer_in(tmp_path, 1, seed=1)
    refusals = []

    def start_the_second():
        with pytest.raises(PrefPadError, match="Another run is writing") as refusal:
            second.train()
        refusals.append(refusal)

    first = trainer_in(tmp_path, 2, with_={"callbacks": [After(2, start_the_second)]})
    first.train()
    assert (len(refusals), second.state.global_step) == (1, 0)
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    assert not (tmp_path / LOCK).exists()


def test_a_save_into_a_folder_that_another_process_writes_loses_neither_model(tmp_path):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    trainer = trainer_in(tmp_path, 1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / LOCK], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(PrefPadError, match=r"Another run is writing .*_unsaved-1"):
            trainer.save_model()
        other.kill()
    assert not (tmp_path / "model.safetensors").exists()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "_unsaved-1").state_dict(), trainer.model.state_dict())
    with only_writer(tmp_path):  # the lock of a killed process is free
        assert (tmp_path / LOCK).exists()


@pytest.mark.parametrize(
    ("task", "shuffled", "settings", "stops"),
    [
        ("dpo", True, {"gradient_accumulation_steps": 2}, [2, 3, 5]),
        ("dpo", False, {}, [1, 4, 5, 6]),
        ("reward", True, {"dataloader_num_workers": 2}, [5]),
        ("kto", True, {}, [6]),
        ("dpo", True, {"save_strategy": "epoch"}, [4]),
    ],
)
@pytest.mark.sweep(5)
def test_a_stream_resumes_in_any_pass_with_the_unbroken_runs_batches(tmp_path, task, shuffled, settings, stops):
    def trained(folder, checkpoint=None):
        stream = Dataset.from_list(text_pairs(4 if task == "kto" else 7)).to_iterable_dataset()
        stream = stream.shuffle(seed=0, buffer_size=8) if shuffled else stream
        trainer = trainer_in(folder, 7, task=task, with_={"train_dataset": stream}, **settings)
        trainer.train(checkpoint)
        return trainer

    whole = trained(tmp_path / "whole")
    assert whole.state.epoch > 1
    for stop in stops:
        resumed = trained(tmp_path / str(stop), str(tmp_path / f"whole/checkpoint-{stop}"))
        assert logged(resumed) == pytest.approx(logged(whole), rel=1e-5), stop
        assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_a_stream_that_a_script_has_wrapped_resumes(tmp_path):
    def trained(checkpoint):
        stream = Dataset.from_list(ROWS).to_iterable_dataset()
        trainer = trainer_in(tmp_path, 2, with_={"train_dataset": stream})
        trainer.train_dataset = torch.utils.data.ChainDataset([trainer.train_dataset])
        trainer.train(checkpoint)
        return trainer.model.state_dict()

    assert_same(trained(None), trained(str(tmp_path / "checkpoint-1")))


def test_a_stream_goes_on_past_its_planned_end_but_not_with_another_encoding(tmp_path):
    def trainer(folder, steps, **settings):
        stream = Dataset.from_list(text_pairs(6)).to_iterable_dataset()
        return trainer_in(folder, steps, with_={"train_dataset": stream}, lr_scheduler_type="constant", **settings)

    whole = trainer(tmp_path / "whole", 6, save_strategy="no")
    whole.train()
    trainer(tmp_path / "out", 4, save_steps=4).train()
    with pytest.raises(PrefPadError, match="`max_length` is 1024 there and 20 here"):
        trainer(tmp_path / "out", 6, max_length=20).train(True)
    longer = trainer(tmp_path / "out", 6, save_steps=4)
    longer.train(True)
    assert logged(longer) == pytest.approx(logged(whole), rel=1e-5)
