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
        ("One answer was 'train.lr'. Lower train.lr.", "One answer was 'train.lr'. Lower learning_rate."),
        ("The model's train.lr isn't 'low'.", "The model's learning_rate isn't 'low'."),
        ("but the row has a, lora.rank. Lower lora.rank.", "but the row has a, lora.rank. Lower lora.adapter_dim."),
        ("Cannot read '/home/data/train.lr'.", "Cannot read 'team/rows/train.lr'."),
    ],
)
def test_a_message_names_only_what_a_job_can_set(text, shown):
    assert in_api_terms(text, {"/home/data": "team/rows"}) == shown


@pytest.mark.parametrize(
    "text",
    [
        "its keys are question, train.lr, and none is known as a completion",
        "these columns are not read: lora.rank, train.lr",
        "line 4: a second header (train.lr, loss) differs from the one on line 1.",
        """Nothing. One answer was "it's data.validation=0.1 now. Or set data.columns.chosen, or train.lr".""",
        "On the row of line 1, with the answer 'a': score raised KeyError: no train.lr",
        "Read pretrain.lr, train.lr_decay, train.lr.csv and old/lora.rank with data.columns.prompt=train.lr.",
    ],
)
def test_a_users_own_words_are_not_reworded(text):
    assert in_api_terms(text, {}) == text
