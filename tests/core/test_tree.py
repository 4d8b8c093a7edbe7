import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.core import tree as tree_module
from prefpad.core.groups import Sample, groups_of, samples_of
from prefpad.core.tree import Slots, plan_tree
from prefpad.encode.tokens import TokenExample

# 256 and 1 swap places when bytes are compared, and few distinct ids make for many shared prefixes.
SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7), min_size=1, max_size=9)
SEEDED = settings(derandomize=True, max_examples=200, deadline=None)


@SEEDED
@given(SEQUENCES, st.sampled_from([None, 4]))
def test_the_row_holds_each_distinct_prefix_once(sequences, multiple):
    tree = plan_tree([np.array(ids) for ids in sequences], multiple)
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert len(tree.input_ids) == sum(tree.lengths) == -(-len(prefixes) // (multiple or 1)) * (multiple or 1)
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.input_ids[path].tolist() == ids
        assert tree.position_ids[path].tolist() == list(range(len(ids)))


@SEEDED
@given(SEQUENCES, st.sampled_from([None, 4]))
def test_a_passs_size_is_that_of_its_tree(sequences, multiple):
    rows = [Sample(np.array(ids), np.empty(0)) for ids in sequences]
    size, tree = Slots(True, multiple).size(rows), plan_tree([row.ids for row in rows])
    assert size.tokens == len(plan_tree([row.ids for row in rows], multiple).input_ids)
    assert size.keys == sum(map(len, tree.contexts))


@SEEDED
@given(SEQUENCES)
def test_a_segment_sees_its_own_path_and_nothing_else(sequences):
    tree = plan_tree([np.array(ids) for ids in sequences])
    paths, end = [path.tolist() for path in tree.paths], 0
    assert len(tree.lengths) <= len(sequences)
    for length, context in zip(tree.lengths, tree.contexts, strict=True):
        end += length
        assert context.tolist() in paths
        assert context[-length:].tolist() == list(range(end - length, end))


@SEEDED
@given(SEQUENCES, st.integers(1, 30), st.booleans(), st.integers(1, 4))
def test_a_split_holds_each_pair_once_within_the_budget(prompts, budget, packed, passes):
    batch = groups_of([TokenExample(np.array(ids), (np.array([5]), np.array([6, 7])), None) for ids in prompts])
    parts = Slots(packed).split(batch, budget, passes)
    assert sorted(batch.index(pair) for part in parts for pair in part) == list(range(len(prompts)))
    assert len(parts) >= min(passes, len(prompts))
    assert all(len(part) == 1 or Slots(packed).count(samples_of(part)) <= budget for part in parts)


def test_a_split_keeps_a_prompts_pairs_together():
    pairs = [
        TokenExample(np.full(20, prompt), (np.array([n]), np.array([9])), None) for n in (3, 4) for prompt in (1, 2)
    ]
    groups = groups_of(pairs)
    assert Slots(packed=True).split(groups, 25) == [groups[::2], groups[1::2]]


def test_a_pass_grows_past_its_budget_only_for_what_it_mostly_holds():
    turns = [TokenExample(np.full(40, chat), (np.array([turn, 9]),), None) for chat in (1, 2) for turn in (3, 4, 5)]
    groups = groups_of(turns)
    assert Slots(packed=True).split(groups, 10, largest=1000) == [groups[:3], groups[3:]]
    assert list(map(len, Slots(packed=True).split(groups, 10, largest=44))) == [2, 1, 2, 1]


def test_the_work_of_splitting_is_linear_in_the_pairs(mocker):
    def comparisons(count):
        ids = np.random.default_rng(0).integers(9, 99, (count, 3, 8))
        spy = mocker.spy(tree_module, "shared_length")
        parts = Slots(packed=True).split(
            groups_of([TokenExample(pair[0], tuple(pair[1:]), None) for pair in ids]), 13 * count
        )
        mocker.stop(spy)
        assert len(parts) == 2
        return spy.call_count

    assert comparisons(1024) < 4.1 * comparisons(256)
