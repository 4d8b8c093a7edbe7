"""A run that began under the earlier revision of the encoding goes on with its pixels and its replies."""

import pytest
import torch
from datasets import Dataset

from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from tests.encode.agents import answer, user
from tests.encode.test_pixels import clear_with_a_bar
from tests.tiny_vision import freeze_tower, tiny_processor, tiny_vlm
from tests.trainers.twins import build

ROW = {"prompt": [user("why")], "chosen": [answer("a red cat", "yes")], "rejected": [answer("a dog", "no")]}


def trainer_of(folder, *, earlier, **settings):
    data = Dataset.from_list([{**ROW, "image": clear_with_a_bar()}])
    given = {"model": freeze_tower(tiny_vlm()), "ref_model": tiny_vlm(seed=1), "processing_class": tiny_processor()}
    with pytest.MonkeyPatch.context() as release:
        if earlier:
            encoding = EncodeSettings(as_chat=False, revision=EARLIER_REVISION)
            release.setattr("prefpad.trainers.base.settings_from_config", lambda *_, **__: encoding)
            release.setattr("prefpad.encode.images.REVISION", EARLIER_REVISION)
        steps = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        return build(folder, with_={**given, "train_dataset": data}, **steps, **settings)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("precompute", [True, False])
def test_a_resumed_run_equals_the_unbroken_one_and_a_new_run_does_not(precompute, tmp_path):
    def trained(name, checkpoint=None, *, earlier=False):
        trainer = trainer_of(tmp_path / name, earlier=earlier, precompute_ref_log_probs=precompute)
        trainer.train(checkpoint)
        return trainer.model.lm_head.weight

    unbroken = trained("unbroken", earlier=True)
    torch.testing.assert_close(trained("resumed", str(tmp_path / "unbroken/checkpoint-1")), unbroken)
    assert not torch.allclose(trained("new"), unbroken)
