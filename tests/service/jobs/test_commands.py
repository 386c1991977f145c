"""A command's messages, in the API's terms."""

import pytest

from tunewright.service.jobs.commands import in_api_terms


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("No pairs. To imitate them, set data.columns.completion=chosen.", "No pairs."),
        (
            "Two have one. Remove them, or set data.columns.chosen and data.columns.rejected.",
            "Two have one. Remove them.",
        ),
        (
            "data.validation=0.1 leaves no rows. Lower it.",
            "Holding rows out for validation leaves no rows. Add rows, or a file under validation/.",
        ),
        (
            "Bad row. Its label is false; set data.columns.label=",
            "Bad row. Its label is false; set data.columns.label=",
        ),
        ("/home/data/a.jsonl passes data.max_length.", "team/rows/a.jsonl passes the config's max_seq_length."),
    ],
)
def test_a_message_names_only_what_a_job_can_set(text, shown):
    assert in_api_terms(text, {"/home/data": "team/rows"}) == shown
