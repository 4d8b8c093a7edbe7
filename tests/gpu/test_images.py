"""Images on the GPU's kernels, against stock TRL there."""

import pytest
from transformers import BitsAndBytesConfig

from tests.gpu.cases import trainer_for
from tests.gpu.test_methods import under_autocast
from tests.tiny_vision import IN_LANGUAGE_MODEL, image_pairs, tiny_processor, tiny_vlm, tower_inputs
from tests.trainers.twins import assert_same_step, logged, lora, parts_of

pytestmark = [pytest.mark.gpu, pytest.mark.parity]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_step_with_an_adapter_on_the_tower_is_near_trls(flash, tmp_path, family):
    def trainer(stock):
        given = {"model": tiny_vlm(family), "processing_class": tiny_processor(family)}
        return trainer_for(tmp_path, stock=stock, rows=image_pairs(), with_=given, fp16=True)

    ours = trainer(stock=False)
    assert parts_of(ours).engines.policy.scorer.kernels.varlen is not None
    assert_same_step(under_autocast(ours), under_autocast(trainer(stock=True)), 0.03)


def test_qlora_reuses_a_frozen_towers_features_from_the_host(tmp_path):
    tiny_vlm("idefics3").save_pretrained(tmp_path / "base")
    given = {
        "model": str(tmp_path / "base"),
        "processing_class": tiny_processor("idefics3"),
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True),
        "peft_config": lora(target_modules=IN_LANGUAGE_MODEL),
    }
    trainer = trainer_for(tmp_path, rows=image_pairs(), with_=given, num_train_epochs=2, learning_rate=0.0)
    seen = tower_inputs(trainer.model)
    trainer.train()
    first, second = logged(trainer)
    assert sum(seen) == 4 and second == pytest.approx(first, rel=1e-4)
    assert not any(each.states.is_cuda for each in parts_of(trainer).engines.policy.scorer.tower.cache._kept.values())
