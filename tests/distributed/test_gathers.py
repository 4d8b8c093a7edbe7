"""What a rank gathers is what was loaded, also where copies rewrite the words that look like NaN."""

import json

import pytest
import torch

from prefpad.models.loading import keep_quantized_weights_trainable
from tests.distributed import gathers
from tests.distributed.launch import finish, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder of one launch, and what each rank found."""
    folder = tmp_path_factory.mktemp("gathers")
    gathers.save_models(folder)
    finish(start("fsdp_qlora", ["tests/distributed/gathers.py", folder], folder / "reports", precision="bf16"))
    return folder, [json.loads((folder / f"found{rank}.json").read_text()) for rank in (0, 1)]


def test_fsdp_qlora_gives_the_log_probs_of_the_unsharded_weights_under_cudas_copy_rule(launched):
    folder, ranks = launched
    for shape in ("even", "uneven"):
        model = gathers.loaded(folder / shape)
        keep_quantized_weights_trainable(model)
        assert any(weight.isnan().any() for weight in model.parameters()), "no packed word looks like a NaN"
        with torch.autocast("cpu", torch.bfloat16), torch.compiler.set_stance("force_eager"):
            expected = gathers.log_probs(model)
        for found in ranks:
            runs = [run for name, run in found.items() if name.startswith(f"{shape},")]
            assert [run["log_probs"] for run in runs] == [expected] * len(runs)
            assert found[f"{shape}, as on CUDA"]["losses"] == found[f"{shape}, plain"]["losses"]


def test_every_rank_stops_if_one_gathers_other_weights_than_were_loaded(launched):
    for faults in (found["faults"] for found in launched[1]):
        assert "Rank 0 gathers other weights than were loaded" in faults["as floats"]
        assert "Rank 1 gathers other weights than were loaded" in faults["policy"]
        assert "Rank 1 gathers other weights than were loaded" in faults["reference"]
        assert "Check that every node reads the same model files" in faults["other files"]
