"""The metrics, each of which scores one answer, and how `auto` chooses among them.

`docs/evaluation.md` defines each metric. Code in an answer is never run.
"""

import json
import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate
from typing import Any, Self

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.errors import DataError

METRICS = ("exact", "number", "json", "label", "boxed", "tatqa")

_MOST_LABEL_WORDS = 5
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_PUBLISHED_TOLERANCES = {"CodeFinQA": 0.01, "CodeTAT-QA": 0.01}  # BizBench's tasks
_MAX_ROUNDING_ERROR = Fraction(1, 100)  # of the reference
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+|\d\d?(?:,\d\d){1,9},\d{3})(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[+-]?\d{1,3}(?!\d))?"
_POWERS = {
    word: power
    for power, words in {
        2: "hundred",
        3: "thousand k",
        5: "lakh",
        6: "million m mm mn mln",
        7: "crore",
        9: "billion b bn bln",
        12: "trillion t tn trn",
    }.items()
    for word in words.split()
}
_UNITS = {"%": "%|per ?cent", "basis points": "bps|basis", "cents": "cent"}
_SCALE = rf"(?!ms\b)(?:{'|'.join(_POWERS)})s?\b"  # ms is milliseconds
_UNIT = rf"(?:[ -]?(?:%|(?:per ?cent|bps|basis points?|cents?)\b)|(?:[ -]?{_SCALE}){{1,2}})?"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-)?(?:[$€£¥₹] ?)?(?P<open>\()?[$€£¥₹]?(?<![a-z\d])(?P<digits>{_DIGITS})"
    rf"(?P<inner>{_UNIT})(?P<close>\))?(?P<outer>{_UNIT})"
)
_CAPITAL_SCALE = re.compile(r"(?<![A-Za-z])(?:(M)M?|(T))\b(?![-&][A-Za-z])")
_NOT_A_SCALE = re.compile(  # metres, tonnes, millimetres, or the start of a word such as T-shirts, unless it is money
    r"(?<![$€£¥₹\d.,])(?<![$€£¥₹][ (-])(\d[\d.,]*)(?:[ -]|(?=mm|m/))(mm|[mt]|[kb](?=[-&][a-z]))\b"
    r"(?! ?(?:[$€£¥₹]|usd|eur|gbp|dollar|pound))"
)
_MEASURE = re.compile(r"[ _-]{0,2}([kcm]?m|[km]?g|t|m?[sl])\b")  # an underscore marks one that is not a scale
_JOINER = re.compile(r"[ (]*(?:[-+/^×÷⁄·]|\*\*?|or)[ (]*|[:,.e]?")  # noqa: RUF001 (what makes two numbers one answer)
_YEAR = re.compile(r"(19|20)\d\d")
_BEFORE_A_YEAR = re.compile(r"\b(in|year|fy|fiscal|during)[ :]*$")
_BEFORE_ANY_DATE = re.compile(r"(\b(for|since|until|by|from|to|and|q\d|end of|as of)|[a-z]{3,9}\.? \d\d?,) $")
_NOT_THE_VALUE = re.compile(r"((^|\s)[<>]=?|[≤≥≠√]|\b(sqrt|log|ln|exp))[ (]*$")  # a bound, or a function of it
# Other ways to write a number, each with the plain way. LaTeX comes first.
_REWRITES = {
    r"(?<!\\)\$([^$]{0,99}\\[a-z]{2,9}\{[^$]{0,99})\$(?!\d)": r"\1",  # these dollar signs only enclose it
    r"\{,\}": ",",
    r"\\[dt]?frac\{([^{}]{1,99})\}\{([^{}]{1,99})\}": r"\1/\2",
    r"\\(?:times|cdot)\b|(?<=\d) ?x ?(?=\d)": "*",
    r"\\div\b": "/",
    r"\\sqrt\b": "√",
    r"\\(?:boxed|text|textbf|mathrm|mathbf|left|right)\b|\\[()\[\]!]|[{}]|\\(?=[%$])": "",
    r"\\[,; ]|[^\S\n]+": " ",
    r"(?<=\d)\$(?!\d)": "",
    r"(?<![\w.,])(\d{1,3}) (\d{3})(?: (\d{3}))?(?: (\d{3}))?(?![\d,])": r"\1\2\3\4",
    rf"(?<=\d) (?:\(?in|usd|eur|gbp) ({_SCALE})\)?": r"\1",
    r"(?<=[a-z])\^-?\d\b| ?± ?[\d.]+": "",  # a unit's power, and a margin of error
    r"(?<=\d)'(?=\d{3}\b)": ",",
    "¢": " cents",
    r"\b(?:us\$|usd ?)(?=[\d(])": "$",
    r"\beur ?(?=[\d(])": "€",
    r"\bgbp ?(?=[\d(])": "£",
    r"\bfy(?=\d)": "fy ",
    r"(?<![\d%)] )\b(?:negative|minus) (?=[$€£¥₹]?\d)": "-",
    r"\bbetween (\S{1,30}(?: \w{1,9})?) and\b": r"\1 or",
    r"(?<!from )(?<!\S)(\S{0,30}\d%?) to (?=\S?\d)": r"\1 or ",
}
_CODE = re.compile(r"0\d+")  # such as a postcode, whose zeros count
_EMPHASIS = re.compile(r"(?<![\w)*])(\*{1,3})(?=[^\s*)])(.{1,500}?)(?<=[^\s*(])\1(?![\w(*])")
_EXPONENT = re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_DASHES = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}", "-") | {"`": None})
_QUOTES = "\"'()[]\u2018\u2019\u201c\u201d"

_Scalar = str | int | float
_TatqaAnswer = _Scalar | Sequence[_Scalar] | None
_TATQA_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "percent": 0.01}
_TATQA_TYPES = ("span", "multi-span", "arithmetic", "count")
_TATQA_DECORATION = str.maketrans("", "", "'\"\\$€£¥%(),[]")
_TATQA_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Score:
    em: float
    f1: float


def score_tatqa_prediction(gold: Any, pred: Any, pred_scale: Any) -> Score:
    if not isinstance(gold, dict) or gold.get("answer_type") not in _TATQA_TYPES or not _is_answer(gold.get("answer")):
        raise DataError(f'"gold" needs an "answer", a "scale" and an "answer_type" ({", ".join(_TATQA_TYPES)})')
    scales = [str(scale or "").strip().lower() for scale in (gold.get("scale"), pred_scale)]
    for scale in scales:
        if scale and not any(word in scale for word in _TATQA_SCALES):
            raise DataError(f"the scale {scale!r} is none of {', '.join(_TATQA_SCALES)}; leave it empty for none")
    if not (pred is None or _is_answer(pred)):
        raise DataError('"pred" must be text, a number or a list of them')
    return Score(*score_tatqa(gold["answer"], gold["answer_type"], scales[0], pred, scales[1]))


def _is_answer(value: Any) -> bool:
    return all(isinstance(item, _Scalar) for item in (value if isinstance(value, list) else [value]))


def suitable_metrics(metric: str, references: Sequence[str], tasks: Sequence[str]) -> list[str]:
    """Resolve `auto` for each row. A task's rows get `label` if their references are a few short texts that repeat."""
    chosen = [suitable_metric(metric, reference, task) for reference, task in zip(references, tasks, strict=True)]
    labels = defaultdict[str, Counter[tuple[str, ...]]](Counter)
    for own, reference, task in zip(chosen, references, tasks, strict=True):
        labels[task][label_of(reference) if own == "exact" else ()] += 1
    classified = {
        task
        for task, counts in labels.items()
        if 2 <= len(counts) <= counts.total() / 2 and all(0 < len(label) <= _MOST_LABEL_WORDS for label in counts)
    }
    return [
        "label" if metric == "auto" and task in classified else own for own, task in zip(chosen, tasks, strict=True)
    ]


def suitable_metric(metric: str, reference: str, task: str = "") -> str:
    """Resolve `auto` to a metric, from this row's reference and task alone."""
    if metric != "auto":
        return metric
    if task.startswith(("TAT-DQA/", "TAT-QA/")):
        return "tatqa"
    if reference.startswith(("{", "[", "```")) and json_fields(reference) is not None:
        return "json"
    text = _normalize(reference).removesuffix(".")
    return "number" if _NUMBER.fullmatch(text) and not _CODE.fullmatch(text) else "exact"


def score_text(metric: str, reference: str, answer: str, tolerance: float | None = None, task: str = "") -> Score:
    """Score one answer. Without a `tolerance`, the task's published one applies, if it has one."""
    metric = suitable_metric(metric, reference, task)
    if metric == "boxed":
        reference, boxed = boxed_part(reference) or reference, boxed_part(answer)
        if not boxed or boxed.replace(" ", "") == reference.replace(" ", ""):
            return Score(*[float(bool(boxed))] * 2)
        return score_text("auto", reference, boxed, tolerance, task)
    if metric == "tatqa":
        answer = answer if reference.endswith(".") else answer.strip().removesuffix(".")  # it would hide the scale
        (gold, scale), (pred, pred_scale) = split_tatqa_answer(reference), split_tatqa_answer(answer)
        return Score(*score_tatqa(gold, task.rpartition("/")[2], scale, pred, pred_scale))
    if metric == "number":
        tolerance = _PUBLISHED_TOLERANCES.get(task) if tolerance is None else tolerance
        right = float(_is_same_number(reference, answer, tolerance))
        return Score(right, right)
    if metric == "label":
        right = float(label_of(reference) == label_of(answer))
        return Score(right, right)
    if metric == "json":
        if (fields := json_fields(reference)) is None:
            raise DataError(f"the reference {reference[:60]!r} is not valid JSON; use another metric")
        return _overlap(sorted(fields.items()), sorted((json_fields(answer) or {}).items()))
    wanted, found = _words(reference), _words(answer)
    if not wanted:  # the reference is all punctuation, which then counts
        wanted, found = _normalize(reference).split(), _normalize(answer).split()
    return _overlap(wanted, found)


def boxed_part(text: str) -> str:
    r"""Return what the last \boxed{...} holds, which is nothing if there is none or it is never closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depths = accumulate((letter == "{") - (letter == "}") for letter in rest) if found else ()
    return next((rest[:end].strip() for end, depth in enumerate(depths) if depth < 0), "")


def _overlap(wanted: Sequence[object], found: Sequence[object]) -> Score:
    shared = sum((Counter(wanted) & Counter(found)).values())
    return Score(float(found == wanted), 2 * shared / (len(wanted) + len(found)) if wanted or found else 1.0)


def label_of(text: str) -> tuple[str, ...]:
    """Return the words that tell one class from another. They are those that `exact` compares."""
    return tuple(_words(text) or _normalize(text).split())


def json_fields(text: str) -> dict[tuple[str, ...], object] | None:
    """Return the value at each path of keys, or None unless the text is valid JSON, perhaps in one code fence."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:  # `int` refuses NaN and Infinity
        value = json.loads(fenced[1] if fenced else text, parse_int=Decimal, parse_float=Decimal, parse_constant=int)
        return _fields_of(value, ())
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _fields_of(value: Any, path: tuple[str, ...]) -> dict[tuple[str, ...], object]:
    if not (isinstance(value, dict) and value):
        return {path: _comparable(value)}
    return {at: field for key, inner in value.items() for at, field in _fields_of(inner, (*path, key)).items()}


def _comparable(value: Any) -> object:
    """Pair a JSON value with its type, since Python takes true for 1."""
    if isinstance(value, dict):
        return dict, frozenset((key, _comparable(inner)) for key, inner in value.items())
    return type(value), tuple(map(_comparable, value)) if isinstance(value, list) else value


def final_answer(text: str) -> str:
    """Return the text that follows any reasoning."""
    return text.rpartition(END_THINK)[2].strip()


def scored_part(answer: str) -> str:
    """Return the part of a generated answer to score, which is empty if its reasoning never ends."""
    return "" if (text := final_answer(answer)).startswith(THINK) else text


def _normalize(text: str) -> str:
    """Fold case, unify minus signs and remove Markdown's emphasis. A multiplication or a power keeps its operator."""
    text = unicodedata.normalize("NFKC", _EXPONENT.sub(r"^\g<0>", text))
    return _EMPHASIS.sub(r"\2", text.translate(_DASHES)).casefold().strip()


def _words(text: str) -> list[str]:
    """Split text into words. Unlike SQuAD's rule, this keeps the signs and points that tell -1.5 from 15."""
    words = (word.rstrip(".,;:!?") for word in _normalize(text).split())
    words = (word if _NUMBER.fullmatch(word) else word.strip(_QUOTES).rstrip(".,;:!?") for word in words)
    return [word.replace(",", "") if _NUMBER.fullmatch(word) else word for word in words if word]


@dataclass(frozen=True)
class _Number:
    value: Fraction  # with its scale applied
    place: Fraction  # what its last digit is worth
    is_whole: bool  # whether it is written without decimals
    unit: str  # a currency's sign, one of `_UNITS`, or nothing
    measure: str  # such as km or kg, or nothing

    @classmethod
    def of(cls, found: re.Match[str]) -> Self:
        figure, after = Decimal(found["digits"].replace(",", "")), found["inner"] + found["outer"]
        scale = 10 ** sum(_POWERS[word.removesuffix("s")] for word in re.findall(_SCALE, after))
        sign = -1 if found["minus"] or (found["open"] and found["close"]) else 1
        exponent = int(figure.as_tuple().exponent)
        units = (name for name, pattern in _UNITS.items() if re.search(pattern, after))
        unit = next(units, "".join(re.findall("[$€£¥₹]", found[0])[:1]))
        measure = named[1] if (named := _MEASURE.match(found.string, found.end())) else ""
        return cls(sign * scale * Fraction(figure), scale * Fraction(10) ** exponent, exponent >= 0, unit, measure)

    def clashes_with(self, other: Self) -> bool:
        """A unit may be left out, but not exchanged."""
        pairs = (self.unit, other.unit), (self.measure, other.measure)
        return any(first and second and first != second for first, second in pairs)

    def rounded(self, place: Fraction) -> int:
        """Round to a whole number of `place`, with halves going away from zero."""
        return math.floor(abs(self.value) / place + Fraction(1, 2)) * (-1 if self.value < 0 else 1)


def _is_same_number(reference: str, answer: str, tolerance: float | None) -> bool:
    """An amount such as "5 m" may be a measurement or have a scale, so both readings are tried."""
    year = bool(_YEAR.fullmatch(reference.strip()))
    for measures in (True, False):
        wanted, found = _last_number(reference, year, measures), _last_number(answer, year, measures)
        if wanted is None and measures:
            raise DataError(f"the reference {reference[:60]!r} holds no number that stands alone; use another metric")
        if wanted and found and wanted.clashes_with(found):
            return False
        if wanted and found and _is_close(wanted, found, tolerance, year):
            return True
    return False


def _is_close(wanted: _Number, found: _Number, tolerance: float | None, year: bool) -> bool:
    error = abs(found.value - wanted.value)
    if tolerance is not None and not year:  # within 1% of 2019 lie forty years
        return error <= Fraction(str(tolerance)) * abs(wanted.value)
    if year or (wanted.is_whole and found.is_whole):
        return not error
    place = max(wanted.place, found.place)
    return wanted.rounded(place) == found.rounded(place) and error <= _MAX_ROUNDING_ERROR * abs(wanted.value)


def _last_number(text: str, year: bool, measures: bool) -> _Number | None:
    """Return the last number in the text, or None if it is part of an expression such as 2*3, 1/2 or 10-20.

    A date after the number is skipped. If a `year` is wanted, an amount after the year is skipped instead. With
    `measures`, the m of "5 m" means metres, and not millions.
    """
    text = _normalize(_CAPITAL_SCALE.sub(r"\1\2n", text))  # only their case tells M and T from metres and tonnes
    for pattern, plain in _REWRITES.items():
        text = re.sub(pattern, plain, text)
    text = _NOT_A_SCALE.sub(r"\1 _\2", text) if measures else text
    if not (found := list(_NUMBER.finditer(text))):
        return None
    before = [text[max(number.start() - 24, 0) : number.start()] for number in found]
    years = [at for at, number in enumerate(found) if _YEAR.fullmatch(number[0].strip("()"))]
    last = len(found) - 1
    if year and years:
        amounts_follow = not any(re.fullmatch(r"[\d,]+", number[0]) for number in found[years[-1] + 1 :])
        last = years[-1] if amounts_follow or _BEFORE_A_YEAR.search(before[years[-1]]) else last
    while not year and last and last in years:
        if not (found[last]["close"] or _BEFORE_A_YEAR.search(before[last]) or _BEFORE_ANY_DATE.search(before[last])):
            break
        last -= 2 if last > 1 and before[last].endswith(", ") else 1  # with its day
    if _NOT_THE_VALUE.search(before[last]):
        return None
    pairs = (found[first : first + 2] for first in (last - 1, last) if 0 <= first < len(found) - 1)
    for left, right in pairs:
        is_fiscal_year = year and left is not found[last] and _YEAR.fullmatch(left[0]) and text[left.end()] in "-/"
        if _JOINER.fullmatch(text, left.end(), right.start()) and not is_fiscal_year:  # 2019-2020 goes by its end
            return None
    return _Number.of(found[last])


def score_tatqa(
    gold: _TatqaAnswer, answer_type: str, scale: str, pred: _TatqaAnswer, pred_scale: str
) -> tuple[float, float]:
    """Return TAT-QA's official exact match and F1, quirks included, so that scores compare with published ones."""
    if not pred:  # so the number 0 is never right, though the text "0" can be
        return 0.0, 0.0
    items = _tatqa_items(pred)
    candidates = [_tatqa_text(items, pred_scale)]
    if len(items) == 1 and not pred_scale and "%" not in items[0] and (value := _tatqa_number(items[0])) is not None:
        candidates.append(f"{value:.4f}")  # lets 0.2342 match 23.42 percent
    wanted = _tatqa_tokens(_tatqa_text(_tatqa_items(gold), scale))
    em, f1 = max(
        (float(tokens == wanted), _tatqa_f1(set(tokens), set(wanted))) for tokens in map(_tatqa_tokens, candidates)
    )
    return em, em if answer_type in ("arithmetic", "count") else f1


def split_tatqa_answer(text: str) -> tuple[list[str], str]:
    """Split an answer in the finance cookbook's format, such as `5 | 7 million`, into its items and its scale."""
    text = text.strip()
    ending = re.search(r"(?:%|\s(thousand|million|billion|percent))$", text, re.IGNORECASE)
    scale = (ending[1] or "percent").lower() if ending else ""
    return [item.strip() for item in text[: ending.start() if ending else None].split("|") if item.strip()], scale


def _tatqa_items(answer: _TatqaAnswer) -> list[str]:
    return [str(item) for item in (answer if isinstance(answer, list | tuple) else [answer])]


def _tatqa_scale(text: str) -> float:
    return next((factor for word, factor in _TATQA_SCALES.items() if word in text.lower()), 1)


def _is_tatqa_number(text: str) -> bool:
    words = text.translate(_TATQA_DECORATION).split()
    try:
        return not math.isnan(float(words[0])) and (len(words) == 1 or _tatqa_scale(words[1]) != 1)
    except (IndexError, ValueError):
        return False


def _tatqa_number(text: str) -> float | None:
    found = re.search(r"[+-]?(\d+(\.\d+)?|\.\d+)", text.translate(_TATQA_DECORATION))
    if not (found and _is_tatqa_number(text)) or found[1].startswith(".") or len(found[1]) > 300:
        return None
    word = re.search(r"[\d.]\s?([a-zA-Z]+)", text)
    value = (float(found[0]) if found[2] else int(found[0])) * _tatqa_scale(word[1] if word else "")
    value *= -1 if re.search(r"\([\d.\s]+\)", text) else 1
    return round(value * (0.01 if re.search(r"[\d.\s]%", text) else 1), 4)


def _tatqa_text(items: list[str], scale: str) -> str:
    def written(item: str) -> str:
        if (value := _tatqa_number(item)) is None:
            return f"{item} {scale}" if scale else item
        return f"{value if '%' in item else round(value, 2) * _tatqa_scale(scale):.4f}"

    return " ".join(map(written, sorted(items)))


def _tatqa_tokens(text: str) -> list[str]:
    def normalized(token: str) -> str:
        token = token if _is_tatqa_number(token) else token.translate(_TATQA_PUNCTUATION)
        return re.sub(r"\b(a|an|the)\b", " ", str(_tatqa_number(token)) if _is_tatqa_number(token) else token)

    return " ".join(map(normalized, text.lower().split(" "))).split()


def _tatqa_f1(found: set[str], wanted: set[str]) -> float:
    precision, recall = (len(found & wanted) / len(tokens) if tokens else 1.0 for tokens in (found, wanted))
    return round(100 * 2 * precision * recall / (precision + recall)) / 100 if precision + recall else 0.0
