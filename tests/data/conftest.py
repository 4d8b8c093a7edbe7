import datasets
import pytest


@pytest.fixture(autouse=True)
def private_cache_and_no_hub(tmp_path_factory, monkeypatch):
    def load_dataset(name, *args, **kwargs):
        pytest.fail(f"{name} was sent to the Hub")

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
