"""TAT-QA's official exact match and F1, quirks included, so that scores compare with published ones."""

import math
import re
import string
from collections.abc import Sequence

Answer = str | int | float | Sequence[str | int | float] | None

SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "percent": 0.01}
TYPES = ("span", "multi-span", "arithmetic", "count")

_DECORATION = str.maketrans("", "", "'\"\\$€£¥%(),[]")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def score(gold: Answer, answer_type: str, scale: str, pred: Answer, pred_scale: str) -> tuple[float, float]:
    if not pred:  # so the number 0 is never right, though the text "0" can be
        return 0.0, 0.0
    items = _items(pred)
    candidates = [_joined(items, pred_scale)]
    if len(items) == 1 and not pred_scale and "%" not in items[0] and (value := _number(items[0])) is not None:
        candidates.append(f"{value:.4f}")  # lets 0.2342 match 23.42 percent
    wanted = _tokens(_joined(_items(gold), scale))
    em, f1 = max((float(tokens == wanted), _f1(set(tokens), set(wanted))) for tokens in map(_tokens, candidates))
    return em, em if answer_type in ("arithmetic", "count") else f1


def split_answer(text: str) -> tuple[list[str], str]:
    """The items and the scale of an answer written as the finance cookbook writes them: `5 | 7 million`."""
    text = text.strip()
    ending = re.search(r"(?:%|\s(thousand|million|billion|percent))$", text, re.IGNORECASE)
    scale = (ending[1] or "percent").lower() if ending else ""
    return [item.strip() for item in text[: ending.start() if ending else None].split("|") if item.strip()], scale


def _items(answer: Answer) -> list[str]:
    return [str(item) for item in (answer if isinstance(answer, list | tuple) else [answer])]


def _factor(text: str) -> float:
    return next((factor for word, factor in SCALES.items() if word in text.lower()), 1)


def _is_number(text: str) -> bool:
    words = text.translate(_DECORATION).split()
    try:
        return not math.isnan(float(words[0])) and (len(words) == 1 or _factor(words[1]) != 1)
    except (IndexError, ValueError):
        return False


def _number(text: str) -> float | None:
    found = re.search(r"[+-]?(\d+(\.\d+)?|\.\d+)", text.translate(_DECORATION)) if _is_number(text) else None
    if not found or found[1].startswith(".") or len(found[1]) > 300:
        return None
    word = re.search(r"[\d.]\s?([a-zA-Z]+)", text)
    value = (float(found[0]) if found[2] else int(found[0])) * _factor(word[1] if word else "")
    value *= -1 if re.search(r"\([\d.\s]+\)", text) else 1
    return round(value * (0.01 if re.search(r"[\d.\s]%", text) else 1), 4)


def _joined(items: list[str], scale: str) -> str:
    def written(item: str) -> str:
        if (value := _number(item)) is None:
            return f"{item} {scale}" if scale else item
        return f"{value if '%' in item else round(value, 2) * _factor(scale):.4f}"

    return " ".join(map(written, sorted(items)))


def _tokens(text: str) -> list[str]:
    def normalised(token: str) -> str:
        token = token if _is_number(token) else token.translate(_PUNCTUATION)
        return re.sub(r"\b(a|an|the)\b", " ", str(_number(token)) if _is_number(token) else token)

    return " ".join(map(normalised, text.lower().split(" "))).split()


def _f1(found: set[str], wanted: set[str]) -> float:
    precision, recall = (len(found & wanted) / len(side) if side else 1.0 for side in (found, wanted))
    return round(100 * 2 * precision * recall / (precision + recall)) / 100 if precision + recall else 0.0
