"""A launch of `scenarios.py`, and its comparison with one process."""

import json

import pytest
import torch
from safetensors.torch import load_file

from prefpad.models.loading import BASE_COPY, is_reward_model, load_model
from prefpad.models.runs import Placement, load_run
from tests.distributed import scenarios
from tests.distributed.launch import finish, start
from tests.distributed.runs import series
from tests.tiny import tiny_model, tiny_tokenizer


def weights(file):
    if "adapter" in file.name:
        return load_file(file)
    return load_model(str(file.parent), reward=is_reward_model(str(file.parent))).state_dict()


class Launch:
    def __init__(self, folder, config, names, ranks=2, **options):
        self.folder = folder
        self.config = config
        scenarios.save_models(folder)
        if "peaks" in names:
            self.large = tiny_model(**scenarios.LARGE).bfloat16()
            self.large.save_pretrained(folder / "large")
        script = ["tests/distributed/scenarios.py", folder, *names]
        self.output = finish(start(config, script, folder / "reports", **options), seconds=900)
        self.ranks = [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(ranks)]

    def assert_equals_one_process(self, name, held, packed=True):
        one, two = self.folder / "one" / name, self.folder / "two" / name
        expected = scenarios.train(self.folder, name.partition("+")[0], one)["history"]
        assert len(set(series(expected, "loss"))) == 3, name
        for found in (rank[name] for rank in self.ranks):
            assert (found["packed"], found["held"]) == (packed, pytest.approx(held, abs=0.02)), name
            for key in ("loss", "grad_norm", "eval_loss"):
                assert series(found["history"], key) == pytest.approx(series(expected, key), rel=2e-4), (name, key)
        for folder in {two, *two.glob("checkpoint-2")}:  # loading rescores the probes that the ranks scored together
            placement = Placement(load_in_4bit="qlora" in name)
            assert load_run(str(folder), None, placement, tokenizer=tiny_tokenizer()).record.probes, name
        files = [path.relative_to(one) for path in one.rglob("*.safetensors")]
        if self.config == "deepspeed_zero3":  # it saves no copy of a reward adapter's base
            files = [file for file in files if BASE_COPY not in file.parts]
        assert len(files) >= 3
        for file in files:
            if not name.endswith("+resumed") or file.parts[0] != "checkpoint-2":
                saved = weights(two / file), weights(one / file)
                torch.testing.assert_close(*saved, rtol=0, atol=2e-5, msg=lambda text: f"{name}: {text}")

    def assert_loads_within_its_shard(self):
        """The models are loaded in fp32, from a checkpoint in bf16."""
        parts = (self.large.model.embed_tokens, self.large.lm_head, *self.large.model.layers[:2])
        allowance = 4 * sum(weight.numel() for part in parts for weight in part.parameters())
        for found in self.ranks:
            for name, load in found["peaks"].items():
                assert load["held"] == pytest.approx(1 / len(self.ranks), abs=0.01), name
                assert load["kept"] <= load["peak"] <= load["kept"] + allowance, name
