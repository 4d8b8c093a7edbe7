"""Rotary embeddings that rescale every position once a sequence is long."""

import pytest
from datasets import Dataset

from prefpad import PrefPadError
from tests.tiny import tiny_model
from tests.trainers.twins import build

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LONG = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("rope", "positions"),
    [(DYNAMIC, 512), ({**LONG, "original_max_position_embeddings": 512}, 1024)],
    ids=["dynamic", "long"],
)
@pytest.mark.parametrize("role", ["train_dataset", "eval_dataset"])
def test_data_that_passes_the_threshold_is_refused(tmp_path, notices, rope, positions, role):
    def trainer(length, **settings):
        model = tiny_model(rope_parameters={**rope, "rope_theta": 1e4}, max_position_embeddings=positions)
        rows = [{"prompt_ids": [7] * (length - 1), "chosen_ids": [8], "rejected_ids": [9]}]
        return build(tmp_path, with_={"model": model, role: Dataset.from_list(rows)}, **settings)

    trainer(512)
    trainer(513, max_length=512)
    assert "rescales" not in notices()
    with pytest.raises(PrefPadError, match="Set `max_length` to 512"):
        trainer(513)
    trainer(513, self_check=False)
    assert "a score would depend on the other rows" in notices()
