import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.collate.sampler import RankBatches, balance, grouped_order, hold_out

PROMPTS = st.lists(st.integers(0, 9), min_size=1, max_size=50).map(np.array)
SEEDED = settings(derandomize=True, max_examples=150, deadline=None)


@SEEDED
@given(PROMPTS, st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_balancing_keeps_each_rounds_pairs_and_each_ranks_count(prompts, batch_size, ranks, grouped):
    size, costs = len(prompts), np.random.default_rng(0).integers(1, 999, len(prompts))
    order = grouped_order(prompts, batch_size, seed=3)
    plain = list(RankBatches(lambda epoch: order, size, batch_size, ranks))
    sampler = RankBatches(
        lambda epoch: order, size, batch_size, ranks, costs=costs, prompts=prompts if grouped else None
    )
    balanced = list(sampler)
    assert len(balanced) == len(sampler) == -(-size // (batch_size * ranks)) * ranks
    assert sorted(pair for batch in balanced for pair in batch) == list(range(size))
    assert list(map(len, balanced)) == list(map(len, plain))
    for start in range(0, len(plain), ranks):
        before, after = plain[start : start + ranks], balanced[start : start + ranks]
        assert {pair for batch in after for pair in batch} == {pair for batch in before for pair in batch}
        if not grouped:
            assert max(costs[batch].sum() for batch in after) <= max(costs[batch].sum() for batch in before)


def test_balancing_evens_out_long_tailed_costs():
    costs = np.random.default_rng(0).lognormal(5.5, 0.7, 32).astype(int)
    batches = np.argsort(costs).reshape(4, 8).tolist()
    loads = [costs[batch].sum() for batch in balance(batches, costs)]
    assert max(loads) < 1.03 * np.mean(loads)


def test_balancing_moves_a_prompts_pairs_together():
    prompts, costs = np.array([0, 0, 1, 1, 2, 2, 3, 3]), np.array([90, 90, 80, 80, 20, 20, 10, 10])
    assert balance([[0, 1, 2, 3], [4, 5, 6, 7]], costs, prompts) == [[4, 5, 2, 3], [0, 1, 6, 7]]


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
