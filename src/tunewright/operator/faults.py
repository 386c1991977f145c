"""Why a resource cannot be served."""

from pydantic import ValidationError

from tunewright.errors import SpecError


class Fault(SpecError):
    """Shown as the reason and the message of the condition Failed."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def first_problem(error: ValidationError) -> str:
    """Without the value, which may be a secret."""
    first = error.errors()[0]
    problem = "should be a map" if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), problem])) + "."
