"""Why a download from the Hugging Face hub failed, in our own words: its client's may quote a token or a password."""

import errno
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunewright.errors import TunewrightError

_AGAIN = "Finished files are kept, so the next try continues the download."
_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EFBIG, errno.ENOTDIR, errno.EEXIST, errno.EIO)
_SLOWER_LISTING = 3  # times the wait for a file's next bytes


@contextmanager
def downloading(name: str, kind: type[TunewrightError], folder: Path | None = None) -> Iterator[None]:
    """For calls of the hub's client that write in `folder`, or by default in its cache."""
    try:
        with time_limits():
            yield
    except TunewrightError:
        raise
    except Exception as error:  # the HTTP client's and the storage client's errors share no root
        raise kind(_refusal(name, error) or _disk_fault(name, error, folder) or _failure(name, error)) from None


@contextmanager
def time_limits() -> Iterator[None]:
    """The client limits its wait for a file, but would wait for a repository's listing for ever."""
    from huggingface_hub import constants, get_session

    def limit(request: Any) -> None:
        usual, given = _SLOWER_LISTING * constants.HF_HUB_DOWNLOAD_TIMEOUT, request.extensions.get("timeout", {})
        request.extensions["timeout"] = {phase: seconds or usual for phase, seconds in given.items()}

    (hooks := get_session().event_hooks["request"]).append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def network_fault(error: BaseException) -> str:
    """A cause and a remedy, for a failure that is not the repository's or the disk's."""
    import httpx2
    from huggingface_hub import errors

    causes = list(_causes(error))
    said = " ".join(map(str, causes)).lower()

    def any_is(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if any_is(errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or download the files first on a machine with a network."
    if any_is(httpx2.LocalProtocolError, UnicodeEncodeError):
        return "the token holds a character that cannot be sent in a header. Correct HF_TOKEN."
    if status := _status(causes):
        if status in (401, 403):
            return f"it refused access (HTTP {status}). Check that HF_TOKEN may read this repository."
        if status == 429:
            return f"it is limiting requests (HTTP 429). Wait a few minutes. {_AGAIN}"
        return f"it answered with HTTP {status}. Try again later. {_AGAIN}"
    if any_is(httpx2.TimeoutException, TimeoutError) or "timed out" in said:
        return f"it timed out. On a slow network, raise HF_HUB_DOWNLOAD_TIMEOUT and HF_HUB_ETAG_TIMEOUT. {_AGAIN}"
    if any_is(ssl.SSLCertVerificationError):
        return "its certificate is not trusted. Name your organisation's certificates in SSL_CERT_FILE."
    if any_is(httpx2.ConnectError, httpx2.ProxyError):
        return f"it could not be reached. Check the network, and any HTTPS_PROXY or HF_ENDPOINT. {_AGAIN}"
    if any_is(httpx2.TransportError) or "consistency check failed" in said:
        return f"the connection broke. {_AGAIN}"
    return f"its client raised {type(error).__name__}. Check the network, and any HF_ENDPOINT. {_AGAIN}"


def _refusal(name: str, error: BaseException) -> str | None:
    from huggingface_hub import errors

    for cause in _causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"The hub has {name}, but not that revision of it. Name one of its branches, tags or commits."
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"{name} is not on this machine, or on the hub. Check the name and, if it is private, HF_TOKEN."
        if isinstance(cause, errors.HFValidationError):
            return f"{name} is not on this machine, and is not a name that the hub can have. Check it."
    return None


def _disk_fault(name: str, error: BaseException, folder: Path | None) -> str | None:
    from huggingface_hub import constants

    place, other = (folder, "") if folder else (constants.HF_HUB_CACHE, ", or set HF_HUB_CACHE to another folder")
    for number in (*_FULL, *_UNWRITABLE):
        # The client of the hub's Xet storage is written in Rust, and gives the number only in its message.
        if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
            cause = "the disk is full" if number == errno.ENOSPC else os.strerror(number).lower()
            remedy = "Free some space" if number in _FULL else "Make it writable"
            return f"Cannot download {name} to {place}: {cause}. {remedy}{other}. {_AGAIN}"
    return None


def _failure(name: str, error: BaseException) -> str:
    return f"{name} is not on this machine, and fetching it from the hub failed: {network_fault(error)}"


def _status(causes: list[BaseException]) -> int | None:
    responses = (getattr(cause, "response", None) for cause in causes)
    return next((response.status_code for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client reports most failures as a file that is missing from its cache, and chains the reason."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
