"""What every request must pass: its host, its origin, the token and the limit on its size."""

import base64
import hmac
import ipaddress
import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.launch.kubernetes import pod
from tunewright.service import problems
from tunewright.service.settings import Settings

_OPEN = ("/v1/health/live", "/v1/health/ready")
_UPLOAD = re.compile(r"/v1/hf/api/(datasets|models)/[^/]+/[^/]+/commit/.+")
_PROMPTS = ("/v1/chat/completions", "/v1/completions")
_MIB = 2**20


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._named = {name.lower() for name in settings.allowed_hosts}
        self._hosts = {"localhost", settings.host.lower(), *self._named}
        if not settings.on_loopback:
            self._hosts.add(socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["root_path"] = self._settings.root_path
        headers, path = Headers(scope=scope), scope["path"].removeprefix(self._settings.root_path)
        limit = self._limit(path)
        try:
            self._check_source(headers)
            if path not in _OPEN and not self._is_callback(path):
                self._check_token(headers.get("authorization", ""))
            if "\0" in path or b"%00" in scope["query_string"]:
                raise HTTPException(400, "An address may not hold NUL.")
            _check_size(int(headers.get("content-length", 0)), limit)
        except HTTPException as refusal:
            return await problems.reply(refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send)
        await self._app(scope, _limited(receive, limit), send)

    def _check_source(self, headers: Headers) -> None:
        """A web page may point a name of its own at this machine, or post to it from a visitor's browser."""
        host = headers.get("host", "").lower()
        if not self._is_ours(_name_in(f"//{host}")):
            raise HTTPException(403, f"This server does not answer to {host[:100]!r}. Name it with --allow-host.")
        origin = headers.get("origin", f"//{host}").lower()
        if origin.partition("//")[2] != host and _name_in(origin) not in self._named:
            raise HTTPException(403, f"Pages of {origin[:100]!r} may not call this server.")

    def _is_ours(self, name: str) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback or not self._settings.on_loopback or name in self._hosts
        return name in self._hosts

    def _check_token(self, authorization: str) -> None:
        """As a bearer, or as the password of any user, which browsers ask for and a URL can hold."""
        if not self._settings.token:
            return
        scheme, _, text = authorization.partition(" ")
        given = text.strip().encode("latin-1")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        if not hmac.compare_digest(given, self._settings.token.encode()):
            challenge = {"www-authenticate": 'Basic realm="Tunewright", charset="UTF-8"'}
            raise HTTPException(401, "Send the server's token, as `Authorization: Bearer TOKEN`.", challenge)

    def _is_callback(self, path: str) -> bool:
        """Pods have tokens of their own, which the routes check."""
        return bool(self._settings.kubernetes) and path.startswith(f"{pod.CALLBACK_PREFIX}/")

    def _limit(self, path: str) -> int:
        if self._is_callback(path):
            return pod.CHUNK_BYTES
        if _UPLOAD.fullmatch(path):  # files travel in base64
            return int(self._settings.max_upload_gb * 1e9 * 4 / 3) + _MIB
        return 32 * _MIB if path in _PROMPTS else _MIB


def _name_in(url: str) -> str:
    try:
        parts = urlsplit(url)
        return "" if parts.username is not None or parts.path else parts.hostname or ""
    except ValueError:
        return ""


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"This request may have at most {limit:,} bytes.")


def _limited(receive: Receive, limit: int) -> Receive:
    """A chunked request states no length."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        _check_size(size, limit)
        return message

    return counting
