import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from prefpad.collate.plan import Plan
from prefpad.collate.tree import plan_tree
from prefpad.encode.tokens import TokenPair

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
    plan = Plan.of_pairs([TokenPair(np.array(ids), np.array([5]), np.array([6, 7]), None, {}) for ids in prompts], 0)
    parts = plan.split(budget, packed, passes)
    assert sorted(pair for part in parts for pair in part) == list(range(len(prompts)))
    assert len(parts) >= min(passes, len(prompts))
    assert all(len(part) == 1 or plan.part(part).cost(packed) <= budget for part in parts)


def test_a_split_keeps_a_prompts_pairs_together():
    pairs = [
        TokenPair(np.full(20, prompt), np.array([n]), np.array([9]), None, {}) for n in (3, 4) for prompt in (1, 2)
    ]
    assert Plan.of_pairs(pairs, 0).split(25, packed=True) == [[0, 2], [1, 3]]
