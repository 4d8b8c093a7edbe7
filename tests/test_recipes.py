"""The recipes as users run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from datasets.exceptions import DatasetNotFoundError
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, Trainer

from prefpad import PrefPadCollator
from prefpad.cli import app
from prefpad.errors import PrefPadError, hub_advice
from prefpad.models.loading import load_config
from prefpad.notices import printable
from prefpad.recipes import dpo, kto, reward
from prefpad.recipes.log import steady_fall
from tests.encode.samples import write_rows
from tests.tiny import logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import parts_of

ROOT = Path(__file__).resolve().parents[1]
FP32 = ["--bf16", "false", "--dtype", "float32", "--use_cpu"]


@pytest.fixture
def run(tmp_path, mocker):
    """Run a recipe in this process, on a tiny model unless told otherwise, and return its trainer."""
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    spy = mocker.spy(Trainer, "train")

    def recipe(*flags, main=dpo.main):
        main([*map(str, ["--model_name_or_path", tmp_path / "base", "--output_dir", tmp_path / "out", *FP32, *flags])])
        return spy.call_args.args[0]

    return recipe


@pytest.mark.parametrize(("flags", "value"), [([], None), (["--as_chat"], True), (["--as_chat", "false"], False)])
def test_as_chat_may_stand_alone_like_any_other_switch(run, tmp_path, flags, value):
    trainer = run(*flags, "--dataset_name", write_rows(tmp_path / "pairs.jsonl", text_pairs(4)), "--max_steps", 1)
    assert trainer.args.as_chat is value


@pytest.mark.parametrize("main", [dpo.main, reward.main])
def test_a_run_holds_out_pairs_saves_and_sums_up(run, tmp_path, capsys, main):
    trainer = run("--dataset_name", write_rows(tmp_path / "pairs.jsonl", text_pairs(40)), "--max_steps", 2, main=main)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (32, 8)
    assert (tmp_path / "out/model.safetensors").exists()  # naming a model brings TRL's defaults, so no LoRA
    summary = capsys.readouterr().out
    for line in (
        r"training loss  \d",
        r"held-out reward accuracy  \d+%",
        r"pairs a second  \d",
        r"compute saved  \d\d%",
    ):
        assert re.search(line, summary)


@pytest.mark.parametrize("main", [dpo.main, kto.main, reward.main])
def test_the_log_has_one_short_line_a_step_and_trackers_get_everything(run, capsys, notices, main):
    trainer = run("--use_peft", "--max_steps", 2, "--logging_steps", 1, "--eval_steps", 2, main=main)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step") or "{" in line]
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [line[:19] for line in lines] == [
        "step 0/2  held out:",
        *(f"step {entry['step']}/2  loss {entry['loss']:.3f}"[:19] for entry in steps),
        "step 2/2  held out:",
    ]
    assert max(map(len, lines)) <= 110 and len(steps[0]) > 10
    assert ("accuracy tied" in lines[0]) == (main is dpo.main)
    assert "Training {:,} of {:,} parameters".format(*trainer.model.get_nb_trainable_parameters()) in notices()


def test_the_log_names_the_unit_of_a_log_prob_and_the_step_of_the_best_checkpoint(run, capsys):
    best = ["--load_best_model_at_end", "--save_strategy", "steps", "--save_steps", 1, "--eval_steps", 1]
    trainer = run(
        *best,
        "--max_steps",
        2,
        "--loss_type",
        "simpo",
        "--greater_is_better",
        "true",
        "--metric_for_best_model",
        "loss",
    )
    printed = capsys.readouterr().out
    first, second, again = (line for line in printed.splitlines()[1:] if "held out:" in line)
    assert trainer.state.best_global_step == 1 and "chosen log-prob/token" in first
    assert again == f"{first}  (the best checkpoint)" and second.startswith("step 2/2")
    assert "the best checkpoint, from step 1" in printed
    assert re.search(r"held-out loss  \S+ -> \S+ -> \S+\n", printed)


@pytest.mark.parametrize(("name", "pairs"), [("simpo", 128), ("orpo", 32)])
def test_a_step_has_as_many_pairs_as_the_authors(name, pairs):
    text = (ROOT / f"recipes/{name}.yaml").read_text()
    settings, gpus = yaml.safe_load(text), int(re.search(r"--num_processes (\d+)", text)[1])
    assert gpus * settings["per_device_train_batch_size"] * settings.get("gradient_accumulation_steps", 1) == pairs


def test_logging_in_is_advised_only_where_the_hub_refused(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(PrefPadError) as broken:
        load_config(str(tmp_path))
    assert "login" not in str(broken.value)
    assert "hf auth login" in hub_advice(DatasetNotFoundError("no such data set"))
    assert hub_advice(ConnectionError()) == "Check the name or path, and the connection."


def test_falling_chosen_log_probs_are_warned_of_once(run, tmp_path, notices):
    rows = [{"prompt": "Q:", "chosen": " the cat sat on the mat", "rejected": " the dog ran"}] * 4
    flags = ["--dataset_name", write_rows(tmp_path / "a.jsonl", rows), "--validation_pairs", 0, "--logging_steps", 1]
    flags += ["--max_steps", 12, "--learning_rate", 2e-3, "--beta", 0.02, "--loss_type"]
    run(*flags, "apo_zero")  # which raises both the chosen reply and the margin
    assert "fallen steadily" not in notices()
    trainer = run(*flags, "apo_down")  # which lowers both replies
    logps = [entry["logps/chosen"] for entry in trainer.state.log_history if "loss" in entry]
    assert logps[-1] < 1.1 * logps[0]
    assert notices().count("fallen steadily") == 1


def test_noise_is_seldom_taken_for_a_fall():
    def warns(drift):
        history = [{"rewards/chosen": 0.1 * value, "logps/chosen": -50} for value in drift]
        return any(steady_fall(history[:end], 0.1) for end in range(len(history) + 1))

    noises = np.random.default_rng(0).normal(0, 15, (100, 60))
    assert sum(map(warns, noises)) <= 10
    assert sum(map(warns, noises - np.arange(60))) >= 90


def test_held_out_prompts_are_answered_before_and_after(run, tmp_path, capsys, tokenizer):
    trainer = run("--max_steps", 2, "--learning_rate", 0.01, "--sample_prompts", 2)
    shown = re.findall(r"\nBefore  (.*?)\nAfter   (.*?)\n(?=\nPrompt|$)", capsys.readouterr().out, re.DOTALL)
    ids = torch.tensor([trainer.eval_dataset[0]["prompt_ids"]])
    assert len(shown) == 2 and shown[0][0] != shown[0][1]
    for text, folder in zip(shown[0], ("base", "out"), strict=True):
        written = AutoModelForCausalLM.from_pretrained(tmp_path / folder).generate(ids, max_new_tokens=96)
        expected = printable(tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True))
        assert text.removesuffix("…").split() == expected.split()


@pytest.mark.parametrize("main", [dpo.main, kto.main, reward.main])
def test_help_opens_with_the_flags_that_matter(capsys, main):
    def shown(flag):
        with pytest.raises(SystemExit) as stop:
            main([flag])
        assert stop.value.code == 0
        return capsys.readouterr().out

    flags, everything = re.findall(r"^  (--\w+)", short := shown("--help"), re.MULTILINE), shown("--help_all")
    assert 19 <= len(flags) <= 21 and short.count("\n") < 45
    assert [flag for flag in [*flags, "--adam_beta1"] if f"{flag} " not in everything] == ["--config"]


def test_flags_win_over_the_yaml_file_and_a_test_split_is_used(run, tmp_path):
    write_rows(tmp_path / "data/train.jsonl", text_pairs(5))
    write_rows(tmp_path / "data/test.jsonl", text_pairs(3, seed=1))
    (tmp_path / "run.yaml").write_text(f"dataset_name: {tmp_path / 'data'}\nbeta: 0.3\nmax_steps: 9\npacking: false\n")
    trainer = run(f"--config={tmp_path / 'run.yaml'}", "--max_steps", 1, "--loss_type", "ipo")
    assert (trainer.beta, trainer.state.global_step, trainer.loss_types, parts_of(trainer).engines.packed) == (
        0.3,
        1,
        ["ipo"],
        False,
    )
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (5, 3)


def test_a_hub_name_and_trls_dataset_mixture_are_loaded_by_datasets(run, tmp_path, mocker):
    splits = {
        name: datasets.Dataset.from_list(text_pairs(n)) for n, name in enumerate(["test_prefs", "train_prefs"], 2)
    }
    hub = mocker.patch("datasets.load_dataset", return_value=datasets.DatasetDict(splits))  # there is no Hub to ask
    flags = ["--dataset_train_split", "train_prefs", "--dataset_test_split", "test_prefs", "--max_steps", 1]
    trainer = run("--dataset_name", "owner/prefs", "--dataset_config", "en", *flags)
    assert hub.call_args.args == ("owner/prefs", "en")
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (3, 2)

    hub.return_value = splits["train_prefs"]
    (tmp_path / "mix.yaml").write_text("datasets:\n- path: owner/a\n- path: owner/b\nvalidation_pairs: 0\n")
    assert len(run("--config", tmp_path / "mix.yaml", "--max_steps", 1).train_dataset) == 6

    (file := tmp_path / "more.csv").write_text("question,chosen,rejected\nWhy?,So.,No.\n")
    (tmp_path / "mix.yaml").write_text(f"datasets:\n- path: owner/a\n- path: {file}\ntest_split_size: 0.25\n")
    trainer = run("--config", tmp_path / "mix.yaml", "--max_steps", 1)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (3, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset_name", "missing.jsonl"], "There is no file or folder missing.jsonl"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--no_such_flag", "1"], "no_such_flag"),
        (["--overlong", "error", "--max_length", 8], "line 1: the pair has"),
        (["--load_in_4bit"], "Add `peft_config` (--use_peft) for QLoRA"),
        (["--model_name_or_path", "./no/such/model"], "'./no/such/model': There is no such folder"),
        (["--beta", "-1"], "`beta` is -1.0; expected a number of at least 0"),
        (["--resume_from_checkpoint", "true"], "no whole checkpoint"),
        (["--dataset_streaming", "true"], "max_steps"),
    ],
)
def test_bad_input_ends_with_a_message_and_no_traceback(run, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    assert stop.value.code == 1
    assert message in capsys.readouterr().err.rpartition("prefpad: error: ")[2]


@pytest.mark.slow
@pytest.mark.extended
def test_every_real_file_is_prepared_and_trained_on_with_no_layout_flags(run, tmp_path, shared_data):
    tiny_model(vocab_size=49152).save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path / "base")
    conversations = ("reasoning-traces", "tau-airline")  # they hold no pairs; the tests of turns read them
    files = sorted(p for p in shared_data.iterdir() if p.suffix != ".md" and not p.name.startswith(conversations))
    assert files
    for path in files:
        folder = tmp_path / path.name
        app(["prepare", str(path), "--model", str(tmp_path / "base"), "-o", str(folder)], standalone_mode=False)
        flags = ["--max_steps", 2, "--per_device_train_batch_size", 1, "--validation_pairs", 0, "--use_peft"]
        trainer = run("--dataset_name", folder, *flags)
        assert (trainer.state.global_step, parts_of(trainer).engines.packed) == (2, True)


@pytest.mark.slow
@pytest.mark.extended
def test_with_no_arguments_held_out_accuracy_rises(tmp_path):
    command = [sys.executable, "-m", "accelerate.commands.launch", str(ROOT / "recipes/dpo.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Packing is on" in done.stderr
    assert int(re.search(r"held-out reward accuracy  tied -> .* (\d+)%\n", done.stdout)[1]) >= 90
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert PeftModel.from_pretrained(base, tmp_path / "outputs/dpo").peft_config["default"].r == 16


SHORT = [
    ("What colour is grass?", "green", "purple"),
    ("How many legs has a dog?", "four", "nine"),
    ("Is ice hot?", "no", "yes"),
    ("What do cows drink?", "water", "petrol"),
    ("Where do fish live?", "in the sea", "in trees"),
    ("What follows Monday?", "Tuesday", "Friday"),
    ("What colour is snow?", "white", "black"),
    ("Is fire hot?", "yes", "no"),
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT = ["--as_chat", "--chat_template", TEMPLATE, "--system_prompt", "Be brief."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "opening"),
    [
        ("google/flan-t5-small", ["--learning_rate", 1e-4], "What"),
        ("google/flan-t5-small", ["--use_peft", "--learning_rate", 1e-3, "--precompute_ref_log_probs"], "What"),
        ("openai-community/gpt2", [*CHAT, "--learning_rate", 1e-5], "system: Be brief.\nuser: What"),
        ("openai-community/gpt2", ["--use_peft", "--lora_target_modules", "c_proj", "--learning_rate", 1e-3], "What"),
    ],
    ids=["t5", "t5-lora-precomputed", "gpt2-chat", "gpt2-lora"],
)
@pytest.mark.extended
def test_real_weights_come_to_prefer_the_chosen_replies(run, tmp_path, mocker, name, flags, opening):
    rows = [{"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in SHORT]
    data = [
        "--dataset_name",
        write_rows(tmp_path / "a.jsonl", rows[:6]),
        "--eval_dataset_name",
        write_rows(tmp_path / "b.jsonl", rows[6:]),
    ]
    collate = mocker.spy(PrefPadCollator, "__call__")
    steps = ["--max_steps", 3, "--logging_steps", 1, "--per_device_train_batch_size", 8, "--save_strategy", "no"]
    trainer = run("--model_name_or_path", name, *data, *steps, *flags)
    assert {len(call.args[1]) for call in collate.call_args_list} == {6, 2}
    assert trainer.processing_class.decode(trainer.train_dataset[0]["prompt_ids"]).startswith(opening)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(0.6931, abs=1e-3)
    assert losses[-1] < losses[0] - 0.01

    @torch.no_grad()
    def preference(model):
        sides = [
            [logp_alone(model, row["prompt_ids"], row[key]) for key in ("chosen_ids", "rejected_ids")]
            for row in trainer.train_dataset
        ]
        return torch.tensor(sides).diff().neg().mean()

    builder = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    assert preference(builder.from_pretrained(tmp_path / "out")) > preference(builder.from_pretrained(name)) + 0.1
    if "c_proj" in flags:
        assert json.loads((tmp_path / "out/adapter_config.json").read_text())["fan_in_fan_out"]
