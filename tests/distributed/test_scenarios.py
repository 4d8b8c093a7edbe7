"""FSDP2 and DeepSpeed on two ranks against one process. Each of them trains all its scenarios in one launch."""

import pytest

from tests.distributed import scenarios
from tests.distributed.runs import series
from tests.distributed.scenario_runs import Launch

pytestmark = pytest.mark.slow


def test_fsdp(tmp_path):
    names = ["full+shards", "qlora_precomputed+wrapped", "reward", "images_qlora"]
    launch = Launch(tmp_path, "fsdp", [*names, "peaks", "waits"])
    for name in names:
        launch.assert_equals_one_process(name, held=0.5)
    launch.assert_loads_within_its_shard()
    for found in launch.ranks:
        assert found["waits"]
        assert found["full+shards"]["reduced_early"]  # so no rank holds whole gradients between two passes
        assert (found["full+shards"]["reference_held"], found["full+shards"]["reference_units"]) == (0.5, 3)
        assert found["qlora_precomputed+wrapped"]["held_at_first"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.extended
def test_fsdp_with_heads_ties_hybrids_and_continued_adapters(tmp_path):
    names = ["head", "tied_head", "tied_full", "full_precomputed", "hybrid_qlora", "dora"]
    names += ["continued", "continued+resumed", "images_full"]
    launch = Launch(tmp_path, "fsdp", names)
    for name in names:
        launch.assert_equals_one_process(name, held=0.5)
    assert "loads the whole model before it is sharded, because the adapter's `use_dora`" in launch.output


@pytest.mark.extended
def test_an_encoder_decoder_trains_under_fsdp(tmp_path):
    Launch(tmp_path, "fsdp", ["t5"]).assert_equals_one_process("t5", held=0.5, packed=False)


@pytest.mark.extended
def test_a_model_in_pieces_is_made_whole_where_fsdp_does_not_run(tmp_path):
    names = ["full", "qlora_precomputed"]
    launch = Launch(tmp_path, "fsdp", names, promote=False)
    assert "This run trains as plain DDP" in launch.output
    for name in names:
        launch.assert_equals_one_process(name, held=1.0)


@pytest.mark.parametrize(("stage", "held"), [(2, 1.0), (3, 0.5)])
@pytest.mark.sweep(2)
def test_deepspeed(tmp_path, stage, held):
    names = [
        "full",
        "tied_head",
        "lora_precomputed",
        *(["hybrid", "reward", "continued", "continued+resumed"] if stage == 3 else []),
    ]
    launch = Launch(tmp_path, f"deepspeed_zero{stage}", [*names, "other_ranks"])
    assert all("the number of ranks is 4 there and 2 here" in found["other_ranks"] for found in launch.ranks)
    for name in names:
        assert all(found[name]["deepspeed"] for found in launch.ranks)
        launch.assert_equals_one_process(name, held=held)


def test_zero3s_ranks_recompute_the_same_layers_and_stop_at_a_damaged_gather(tmp_path):
    launch = Launch(tmp_path, "deepspeed_zero3", ["little_memory", "damaged"])
    expected = scenarios.train(tmp_path, "head", tmp_path / "one")["history"]
    for found in launch.ranks:
        assert found["little_memory"]["kept"] == [1]
        assert series(found["little_memory"]["history"], "loss") == pytest.approx(series(expected, "loss"), rel=2e-4)
        assert "gathers other weights than were loaded" in found["damaged"]
