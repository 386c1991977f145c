"""Errors with both the `error` that OpenAI's clients read, and the `detail` that NVIDIA's do."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from tunewright.errors import ModelError
from tunewright.inference.orders import Fault, Refusal
from tunewright.service import problems

_STATUS: dict[Fault, int] = {"no_room": 503, "failure": 503}
_CODES = {404: "model_not_found", 409: "model_not_ready", 429: "too_many_requests", 503: "unavailable"}


class Refused(HTTPException):
    def __init__(self, refusal: Refusal) -> None:
        status = _STATUS.get(refusal.fault, 400)
        super().__init__(status, refusal.message, {"retry-after": "5"} if status == 503 else None)
        self.code = refusal.fault


class OpenAiRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explained(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                problem = error.errors()[0]  # without its input, which may be large
                place = ".".join(part[:100] for part in map(str, problem["loc"][1:]))
                cause = f"{place and f'{place}: '}{problem['msg'].removeprefix('Value error, ')}."
                return _reply(HTTPException(400, cause), place or None)
            except ModelError as error:
                return _reply(Refused(Refusal(fault="unusable_model", message=str(error))))
            except problems.Invalid as error:
                return _reply(HTTPException(400, error.message))
            except HTTPException as error:
                return _reply(error)

        return explained


def body(error: HTTPException, parameter: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    code = error.code if isinstance(error, Refused) else _CODES.get(error.status_code, "invalid_request")
    return {"error": {"message": error.detail, "type": kind, "param": parameter, "code": code}, "detail": error.detail}


def _reply(error: HTTPException, parameter: str | None = None) -> Response:
    return Response(json.dumps(body(error, parameter)), error.status_code, error.headers, "application/json")
