"""A recipe on several ranks, beside one process at the same global batch."""

import importlib

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from tests.distributed.launch import read_reports, start
from tests.encode.samples import write_rows
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer

FP32 = ["--dtype", "float32", "--bf16", "false"]


class Run:
    """A tiny model and a data file, with the flags that point a recipe at them."""

    def __init__(self, folder, task, pairs, *flags, qlora=True):
        self.folder, self.task, self.reports = folder, task, folder / "reports"
        tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(folder / "base")
        tiny_tokenizer().save_pretrained(folder / "base")
        write_rows(folder / "pairs.jsonl", text_pairs(pairs))
        self.flags = [
            *(["--config", f"recipes/{task}_qlora_8b.yaml"] if qlora else []),
            *("--model_name_or_path", folder / "base", "--dataset_name", folder / "pairs.jsonl"),
            *("--learning_rate", 2e-3, "--warmup_steps", 0, "--logging_steps", 1, "--num_train_epochs", 2),
            *("--validation_pairs", 0, "--gradient_accumulation_steps", 1, "--disable_tqdm", "true", *flags),
        ]

    def start(self, config, *flags, **options):
        ours = ["--output_dir", self.folder / "two", "--per_device_train_batch_size", 2, *flags]
        return start(config, [f"recipes/{self.task}.py", *self.flags, *ours], self.reports, **options)

    def alone(self, mocker, *flags):
        spy = mocker.spy(Trainer, "train")
        ours = ["--output_dir", self.folder / "one", "--per_device_train_batch_size", 4, *flags]
        importlib.import_module(f"prefpad.recipes.{self.task}").main(list(map(str, [*self.flags, *ours])))
        return spy.call_args.args[0].state.log_history

    def assert_equals_one_process(self, mocker, *, steps, held, weights="adapter_model", device="cpu", ranks=2):
        expected = self.alone(mocker, "--use_cpu", device == "cpu")
        for report in read_reports(self.reports, ranks):
            assert (report["world_size"], report["device"], report["packed"]) == (ranks, device, True)
            assert report["held"] == pytest.approx(held, abs=0.02)
            for key in ("loss", "grad_norm"):
                assert len(series(expected, key)) == steps
                assert series(report["history"], key) == pytest.approx(series(expected, key), rel=2e-4)
        assert len(set(series(expected, "loss"))) == steps
        one, two = (load_file(self.folder / name / f"{weights}.safetensors") for name in ("one", "two"))
        torch.testing.assert_close(two, one, rtol=0, atol=2e-4)


def series(history, key):
    return [entry[key] for entry in history if key in entry]
