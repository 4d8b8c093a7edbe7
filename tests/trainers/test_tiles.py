"""MLPs and norms in tiles of tokens, as a pair that is too long for the memory gets them."""

import pytest
from transformers import RwkvConfig, RwkvForCausalLM

from prefpad.engine.memory import free as memory
from prefpad.engine.memory.tiles import TILES, tileable
from prefpad.engine.structure import text_layers
from tests.tiny import text_pairs
from tests.trainers.twins import assert_same_step, build, one_step, parts_of


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3_text", {}),  # its norms of queries and keys take the heads first
        ("mixtral", {}),  # the auxiliary loss needs every tile's router scores
        ("gpt_oss", {"packing": False}),  # its MLP returns two tensors
        ("lfm2", {}),
        ("gpt_neo", {}),  # its MLPs run once for each distinct token
        ("bloom", {}),  # its MLP also takes the residual
    ],
)
@pytest.mark.sweep(2)
def test_tiles_keep_trls_loss_and_gradient(tmp_path, mocker, notices, family, settings):
    expected = one_step(build(tmp_path, stock=True, family=family, rows=text_pairs(2)))
    mocker.patch.object(memory, "free_memory", return_value=1)
    assert_same_step(one_step(build(tmp_path, family=family, rows=text_pairs(2), **settings)), expected, 5e-5)
    assert "so MLPs and norms run in tiles" in notices()


def test_the_reference_of_a_long_pair_runs_in_tiles_too(tmp_path, mocker):
    trainer, lengths = build(tmp_path, rows=text_pairs(1)), []
    parts_of(trainer).engines.check()
    trainer.ref_model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: lengths.append(args[0]))
    mocker.patch.object(memory, "free_memory", return_value=1)
    one_step(trainer)
    assert len(lengths) == TILES


def test_a_part_that_may_mix_tokens_is_left_whole():
    model = RwkvForCausalLM(RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2))
    assert {type(part).__name__ for part in tileable(text_layers(model), packed=False)} == {"LayerNorm"}
