"""Which data a recipe's flags pick."""

from types import SimpleNamespace

import datasets
import pytest
from datasets import Dataset

from prefpad import PrefPadError
from tests.data.samples import CHAT, ROW, read, write


def picked(**flags):
    from trl import DatasetMixtureConfig

    from prefpad.trainers.arguments import DataArguments, Recipe

    sources = Recipe(DataArguments(**flags), None, None, DatasetMixtureConfig()).datasets()
    return [source and source.name for source in sources]


@pytest.fixture
def hub(mocker):
    splits = dict.fromkeys(["train_prefs", "train_sft", "test_prefs", "test_sft"], Dataset.from_list([ROW]))
    return mocker.patch.object(datasets, "load_dataset", return_value=splits)


def test_the_test_split_is_the_twin_of_the_training_split(hub):
    flags = {"dataset_train_split": "train_prefs", "dataset_data_dir": "en", "dataset_revision": "v1"}
    assert picked(dataset_name="a/b", **flags) == ["a/b (train_prefs)", "a/b (test_prefs)"]
    assert [call.kwargs for call in hub.call_args_list] == [
        {"streaming": False, "data_dir": "en", "revision": "v1"}
    ] * 2


def test_the_test_split_flag_applies_to_separate_evaluation_data(hub, caplog):
    flags = {"eval_dataset_name": "a/b", "dataset_test_split": "test_sft"}
    assert picked(dataset_name=write("a.jsonl", [ROW]), **flags) == ["a.jsonl", "a/b (test_sft)"]
    assert picked(dataset_name="a.jsonl", **{**flags, "eval_dataset_name": "a.jsonl"}) == ["a.jsonl", "a.jsonl"]
    assert "--dataset_test_split is ignored" in caplog.text


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"dataset_name": "a/b"}, "Set --dataset_train_split to"),
        ({"dataset_test_split": "dev"}, "Leave --dataset_test_split out"),
        ({"eval_dataset_name": "a/b"}, "Set --dataset_test_split to"),
        ({"dataset_config": "en"}, "Leave out --dataset_config"),
        ({"dataset_revision": "v1"}, "Leave out --dataset_revision"),
    ],
)
def test_an_error_names_the_recipes_flag(flags, named, hub):
    with pytest.raises(PrefPadError, match=named):
        picked(**{"dataset_name": write("a.jsonl", [ROW]), **flags})


def test_test_data_is_trained_on_only_by_name():
    write("data/test.jsonl", [ROW])
    with pytest.raises(PrefPadError, match="pass --dataset_train_split test"):
        picked(dataset_name="data")
    assert picked(dataset_name="data", dataset_train_split="test")[0] == "data (test)"


def mixed(*entries, **options):
    from trl import DatasetMixtureConfig

    from prefpad.trainers.arguments import DataArguments, Recipe

    config = SimpleNamespace(seed=1, data_seed=None, strict=False, resume_from_checkpoint=None)
    sources = Recipe(DataArguments(), config, None, DatasetMixtureConfig(list(entries), **options)).datasets()
    return [source and read(source) for source in sources]


def test_a_mixture_reads_each_entry_by_its_own_layout(hub):
    hub.return_value = Dataset.from_list([CHAT])
    write("b.csv", "question,response_a,response_b,winner,system\nQ,bad,good,b,Left out\n")
    table = {"path": "b.csv", "columns": ["question", "response_a", "response_b", "winner"]}
    assert mixed({"path": write("a.jsonl", [ROW])}, table, {"path": "a/b"}) == [[ROW, CHAT, CHAT], None]
    with pytest.raises(PrefPadError, match=r"no file or folder c.jsonl"):
        mixed({"path": "c.jsonl"})


def test_a_mixture_keeps_to_its_fractions():
    entries = (
        {"path": write("a.jsonl", [ROW] * 9), "fraction": 3},
        {"path": write("b.jsonl", [CHAT] * 2), "fraction": 1},
    )
    assert mixed(*entries)[0] == [ROW] * 6 + [CHAT] * 2


@pytest.mark.parametrize("path", ["a.jsonl", "a/b"])
def test_a_mixtures_test_split_is_the_same_in_every_process(path, hub):
    rows = [{**ROW, "prompt": str(number)} for number in range(40)]
    hub.return_value, _ = Dataset.from_list(rows), write("a.jsonl", rows)
    train, test = mixed({"path": path}, test_split_size=0.25)
    assert (len(test), sorted(train + test, key=rows.index)) == (10, rows)
    assert mixed({"path": path}, test_split_size=0.25) == [train, test]


def parsed(*flags):
    from prefpad import PrefPadDPOConfig
    from prefpad.trainers.arguments import Recipe

    return Recipe.parse(PrefPadDPOConfig, flags, defaults={"bf16": False}, without_model={}, without_data={})


@pytest.mark.parametrize(
    "flags",
    ["--lora_r 8", "--lora_r 16", "--lora-alpha=32", "--use_dora", "--config lora.yaml", "--use_peft false --lora_r 8"],
)
def test_an_adapters_setting_without_an_adapter_is_refused(flags):
    write("lora.yaml", "lora_r: 16\n")
    with pytest.raises(PrefPadError, match=r"would change nothing.*Add --use_peft"):
        parsed(*flags.split())
    assert parsed(*flags.split(), "--use_peft").model.use_peft


def test_a_flag_turns_off_the_adapter_of_a_yaml_file():
    write("lora.yaml", "use_peft: true\nlora_r: 8\n")
    assert not parsed("--config", "lora.yaml", "--use_peft", "false").model.use_peft


def test_training_data_that_is_named_twice_is_refused():
    write("mixed.yaml", "datasets:\n  - path: a.jsonl\n")
    with pytest.raises(PrefPadError, match="Both `dataset_name` and `datasets`"):
        parsed("--config", "mixed.yaml", "--dataset_name", "b.jsonl").datasets()


def test_a_recipe_reads_both_files_in_the_named_encoding():
    for name in ("a.csv", "b.csv"):
        write(name, "prompt,chosen,rejected\nQ,да,нет\n".encode("cp1251"))
    recipe = parsed("--dataset_name", "a.csv", "--eval_dataset_name", "b.csv", "--dataset_encoding", "cp1251")
    assert [read(source)[0]["chosen"] for source in recipe.datasets()] == ["да", "да"]
