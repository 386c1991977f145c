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
        ("/home/data/a.jsonl passes data.max_length.", "team/rows/a.jsonl passes the config's max_seq_length."),
    ],
)
def test_a_message_names_only_what_a_job_can_set(text, shown):
    assert in_api_terms(text, {"/home/data": "team/rows"}) == shown


def test_too_few_rows_for_validation_gets_a_remedy_that_a_job_has():
    assert "under validation/" in in_api_terms("data.validation=0.1 leaves no rows to train on.", {})
