"""Rewards on which the answers of a model with random weights differ, so that every group is trained on."""

from statistics import fmean


def mean_token_id(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [fmean(ids) for ids in completion_ids]
