"""The cookbook's rules for a TAT-DQA question: its band of the page, its answer and its trace."""

from typing import Any

Page = dict[str, Any]  # of the OCR: {"bbox": ..., "blocks": [{"uuid": ..., "bbox": ..., "text": ...}]}
Question = dict[str, Any]

_ABOVE, _BELOW, _LEAST = 130, 100, 420  # in the OCR's units


def marked_blocks(question: Question) -> set[str]:
    return {uuid for mapping in question.get("block_mapping") or [] for uuid in mapping}


def band(page: Page, question: Question) -> tuple[float, float]:
    """Its top and bottom. Without evidence on this page, the whole of it."""
    height, marked = page["bbox"][3], marked_blocks(question)
    if not (boxes := [block["bbox"] for block in page["blocks"] if block["uuid"] in marked]):
        return 0, height
    top, bottom = max(0, min(box[1] for box in boxes) - _ABOVE), min(height, max(box[3] for box in boxes) + _BELOW)
    growth = max(0, _LEAST - (bottom - top)) / 2
    return max(0, top - growth), min(height, bottom + growth)


def band_text(page: Page, top: float, bottom: float) -> str:
    touching = (block for block in page["blocks"] if block["bbox"][3] >= top and block["bbox"][1] <= bottom)
    return "\n".join(block["text"].strip() for block in touching)


def answer_text(question: Question) -> str:
    answer, scale = question["answer"], question.get("scale") or ""
    text = " | ".join(str(item).strip() for item in (answer if isinstance(answer, list) else [answer]))
    suffix, gap = ("%", "") if scale == "percent" else (scale, " ")
    return text if text.lower().endswith(suffix.lower()) else f"{text}{gap}{suffix}"


def trace(question: Question) -> str:
    facts = " ; ".join(filter(None, (str(fact).strip() for fact in question.get("facts") or [])))
    labelled = {"Facts": facts, "Derivation": str(question.get("derivation") or "").strip()}
    lines = [f"{label}: {text}" for label, text in labelled.items() if text] or ["The page states the answer."]
    return "\n".join([*lines, f"Scale: {question.get('scale') or 'none'}", f"Answer: {answer_text(question)}"])
