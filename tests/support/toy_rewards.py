"""Rewards in TRL's form, on which a random model's answers differ."""


def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / max(1, len(ids)) for ids in completion_ids]


def patchy(completion_ids, level, **_):
    """Every answer to a row of level 0 gets the same, and some answers to one of level 1 get nothing."""
    scores = even(completion_ids)
    return [
        0.5 if n == 0 else None if n == 1 and ids[0] % 3 == 0 else score
        for n, ids, score in zip(level, completion_ids, scores, strict=True)
    ]


def failing_later(completion_ids, level, trainer_state, **_):
    return [
        score / (trainer_state.global_step < 2 or n != 2) for n, score in zip(level, even(completion_ids), strict=True)
    ]
