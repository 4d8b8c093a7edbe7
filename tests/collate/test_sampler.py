import math
from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.collate.sampler import RankBatches, balance, grouped_order, hold_out
from prefpad.core.tree import merge_neighbours
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.table import to_row
from tests.encode.samples import SMOL, real_tokenizer

PROMPTS = st.lists(st.integers(0, 9), min_size=1, max_size=50).map(np.array)
SEEDED = settings(derandomize=True, max_examples=150, deadline=None)


@SEEDED
@given(PROMPTS, st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_balancing_keeps_each_pairs_step_and_weight_and_each_batchs_size(
    prompts, batch_size, ranks, accumulation, grouped
):
    size, costs = len(prompts), np.random.default_rng(0).integers(1, 999, len(prompts))
    order = grouped_order(prompts, batch_size, seed=3)
    plain = list(RankBatches(lambda epoch: order, size, batch_size, ranks))
    options = {"accumulation": accumulation, "costs": costs, "prompts": prompts if grouped else None}
    sampler = RankBatches(lambda epoch: order, size, batch_size, ranks, **options)
    balanced = list(sampler)

    def steps_and_weights(batches):
        rounds = [list(chain(*batches[start : start + ranks])) for start in range(0, len(batches), ranks)]
        return sorted((pair, at // accumulation, 1 / len(pairs)) for at, pairs in enumerate(rounds) for pair in pairs)

    assert len(balanced) == len(sampler) == math.ceil(size / (batch_size * ranks)) * ranks
    assert list(chain(*plain)) == order
    assert list(map(len, balanced)) == list(map(len, plain))
    assert steps_and_weights(balanced) == steps_and_weights(plain)


@pytest.fixture(params=["long-tailed", "hh-helpful"])
def tokens(request):
    """The tokens of each pair's tree."""
    if request.param == "long-tailed":
        return np.random.default_rng(0).lognormal(5.3, 0.6, 2048).clip(20, 1100).astype(int)
    counts, path = RowCounts(), request.getfixturevalue("shared_data") / "hh-helpful.jsonl"
    pairs = list(open_source(str(path)).pairs_only().examples(counts))
    return np.array(
        [to_row(pair)["tokens"] for pair in Encoder(real_tokenizer(SMOL), EncodeSettings()).encode(pairs, counts)]
    )


def test_over_the_passes_of_a_step_the_slowest_rank_has_at_most_a_tenth_more_tokens_than_the_mean(tokens):
    order = np.random.default_rng(0).permutation(len(tokens)).tolist()
    for ranks, (batch_size, accumulation) in product([8, 64], [(1, 16), (2, 8), (8, 2)]):
        size = len(tokens) - len(tokens) % (16 * ranks)
        sampler = RankBatches(lambda epoch: order, size, batch_size, ranks, accumulation=accumulation, costs=tokens)
        for step in np.reshape([tokens[batch].sum() for batch in sampler], (-1, accumulation, ranks)):
            waited = sum(step[members].sum(axis=0).max() for members in merge_neighbours(step.T, 4096))
            assert waited <= 1.1 * step.sum() / ranks, (ranks, batch_size)


def test_balancing_moves_a_prompts_pairs_together():
    prompts, costs = np.array([0, 0, 1, 1, 2, 2, 3, 3]), np.array([90, 90, 80, 80, 20, 20, 10, 10])
    assert balance([[[0, 1, 2, 3], [4, 5, 6, 7]]], costs, prompts) == [[[0, 1, 6, 7], [2, 3, 4, 5]]]


def test_prompts_that_fit_a_batch_are_not_divided():
    prompts = np.repeat(np.arange(12), [4, 3, 1, 2, 2, 3, 1, 4, 1, 1, 1, 1])
    batches = np.reshape(grouped_order(prompts, 4, seed=0), (-1, 4))
    assert sum(len(set(prompts[batch])) for batch in batches) == 12


def test_the_grouped_order_follows_its_seed():
    prompts = np.arange(40) // 3
    assert grouped_order(prompts, 4, seed=1) == grouped_order(prompts, 4, seed=1) != grouped_order(prompts, 4, seed=2)


def test_held_out_prompts_are_not_trained_on():
    prompts = np.arange(60) // 3
    held = hold_out(prompts, 10, seed=0)
    assert held.sum() == 9
    assert not set(prompts[held]) & set(prompts[~held])
    assert hold_out(np.zeros(20, dtype=int), 4, seed=0).sum() == 4
