"""Finding shared prefixes, laying them out, and packing the examples that have them."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewright.data.encoder import Example
from tunewright.data.packing import make_micro_batch
from tunewright.data.prefixes import SHORTEST_PREFIX, find_prefixes, group_by_prefix
from tunewright.distributed.runner import ModelRunner, even_groups

IMAGE = 9


def example(*runs, images=()):
    """From pairs of a token and how often it repeats."""
    ids = np.concatenate([np.full(count, token, np.int32) for token, count in runs])
    return Example(ids, np.ones(len(ids), bool), images=images)


def lengths_of(examples, mtp_depth=0):
    return [[prefix.length for prefix in own] for own in find_prefixes(examples, IMAGE, mtp_depth)]


def pack(examples, limit):
    return ModelRunner(SimpleNamespace()).pack(examples, limit, None, find_prefixes(examples, IMAGE, 0))


runs = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 64, 70, 200])), min_size=1, max_size=4)
steps = st.lists(runs.map(lambda some: example(*some)), min_size=1, max_size=12)


@given(steps, st.integers(0, 3), st.integers(0, 2), st.data())
def test_a_computed_token_has_the_history_and_lookahead_of_all_that_it_stands_for(examples, depth, padding, data):
    prefixes = find_prefixes(examples, IMAGE, depth)
    kept = sorted(data.draw(st.sets(st.sampled_from(range(len(examples))), min_size=1)))
    batch = make_micro_batch([examples[i] for i in kept], None, padding, [prefixes[i] for i in kept])
    tree, paths = batch.tree, []
    for parent, own in zip(tree.parents, np.split(np.arange(len(tree.sources)), np.cumsum(tree.lengths)), strict=False):
        paths.append([*(paths[parent] if parent >= 0 else ()), *own])
    leaves = [path for number, path in enumerate(paths) if number not in tree.parents]
    places = [list(own) for own in np.split(tree.places, np.cumsum(batch.lengths)[:-1])]
    assert sorted(leaves) == sorted(places) and min(tree.lengths) > 0
    assert not padding or places[-1] == list(range(batch.computed_tokens, len(tree.sources)))
    for ahead in range(depth + 1):
        want = [token for row in batch.rows for token in [*row.ids, *[0] * ahead][ahead:]]
        assert batch.computed_ids(ahead)[tree.places].tolist() == want


def test_prefixes_nest_and_end_before_the_tokens_that_mtp_reads():
    examples = [example((1, 100), (2, 80), (3, 5)), example((1, 100), (4, 9)), example((1, 100), (2, 80), (5, 1))]
    assert lengths_of([*examples, example((6, 300))]) == [[99, 179], [99], [99, 179], []]
    assert lengths_of(examples, mtp_depth=3) == [[97, 177], [97], [97, 177]]


def test_a_short_prefix_is_not_shared():
    assert lengths_of([example((1, SHORTEST_PREFIX), (token, 9)) for token in (2, 3)]) == [[], []]
    assert lengths_of([example((1, 100), (2, 30), (token, 99)) for token in (2, 3)] + [example((1, 101))]) == [[99]] * 3


def test_equal_tokens_of_other_images_are_not_shared_and_the_same_images_are_read_once():
    pages = [example((1, 100), (IMAGE, 80), (2, 3), (n, 5), images=(name,)) for n, name in enumerate("aab", 3)]
    assert lengths_of(pages) == [[99, 182], [99, 182], [99]]
    read = []
    make_micro_batch(pages, lambda row: read.append(row.images) or {}, 0, find_prefixes(pages, IMAGE, 0))
    assert read == [("a",), ("b",)]


@given(steps, st.integers(1, 3000), st.integers(1, 3), st.integers(1, 2))
def test_each_example_is_packed_once_and_within_the_limit(examples, limit, ranks, least):
    lengths, prefixes = list(map(len, examples)), find_prefixes(examples, IMAGE, 0)
    groups, sizes = group_by_prefix(
        lengths, prefixes, limit, lambda *some: even_groups(*some, ranks, least), ranks, least
    )
    assert sorted(index for group in groups for index in group) == list(range(len(examples)))
    for group, size in zip(groups, sizes, strict=True):
        if len(group) > 1:
            batch = make_micro_batch([examples[i] for i in group], None, 0, [prefixes[i] for i in group])
            assert batch.computed_tokens <= size <= limit


@pytest.mark.parametrize(("limit", "count"), [(2600, 8), (6000, 2), (20000, 1)])
def test_pairs_stay_together_and_in_order(limit, count):
    examples = [example((10 + pair, 1000), (answer, 100 + pair)) for answer in (1, 2) for pair in range(8)]
    batches = pack(examples, limit)
    assert (
        len(batches) == count and sum(batch.computed_tokens for batch in batches) == sum(map(len, examples)) - 8 * 999
    )
    assert all(sorted(batch.rows, key=examples.index) == list(batch.rows) for batch in batches)


def test_one_system_prompt_is_spread_evenly_over_the_ranks():
    examples = [example((1, 1000), (10 + number, 100)) for number in range(12)]
    prefixes = find_prefixes(examples, IMAGE, 0)
    groups, _ = group_by_prefix([1100] * 12, prefixes, 9999, lambda *some: even_groups(*some, 3, 1), 3, 1)
    assert list(map(len, groups)) == [4, 4, 4]


def test_a_step_that_would_save_little_shares_nothing():
    (batch,) = pack([example((1, 100), (token, 4000)) for token in (2, 3)], 9999)
    assert batch.computed_tokens == batch.tokens


def test_a_micro_batch_is_no_larger_than_the_planner_expects():
    """With examples of one length, it counts on two of them in a micro-batch, and not on the limit."""
    batches = pack([example((1, 900), (10 + number, 100)) for number in range(20)], 2999)
    assert 1000 < max(batch.computed_tokens for batch in batches) <= 2000 and len(batches) < 10
