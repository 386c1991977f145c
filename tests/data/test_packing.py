"""Packing examples into micro-batches."""

from hypothesis import example, given
from hypothesis import strategies as st

from tunewright.data.packing import pack_by_length


@given(st.lists(st.integers(1, 60), max_size=40), st.integers(1, 150))
@example([15] * 19, 20)  # no two fit together
def test_groups_hold_every_row_once_and_within_the_limit(lengths, limit):
    groups = pack_by_length(lengths, limit)
    assert sorted(index for indices in groups for index in indices) == list(range(len(lengths)))
    assert all(indices and (len(indices) == 1 or sum(lengths[i] for i in indices) <= limit) for indices in groups)
    assert len(groups) <= 2 * sum(lengths) / limit + 1
    assert len(groups) <= 1 or sum(lengths) > limit
