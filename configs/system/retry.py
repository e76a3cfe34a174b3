"""The one rule for a store that fails: what may pass is tried again patiently, and the rest is named at once."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import tenacity
from fsspec import get_filesystem_class

from wamkit.configs.errors import StorageError, StoreUnavailable, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = "WAM_STORE_PATIENCE"  # seconds; in the environment, so that every process of a job has it
DEFAULT_PATIENCE = 300.0
# What NFS, Lustre and the like report while a server is away.
PASSING_ERRNOS = {
    errno.EIO,
    errno.ESTALE,
    errno.EBUSY,
    errno.EAGAIN,
    errno.ENOTCONN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}
# A HEAD request has no body, so there an expired token is only "400".
EXPIRED_KEYS = {"ExpiredToken", "TokenRefreshRequired", "400"}
PASSING_S3_CODES = {*EXPIRED_KEYS, "RequestTimeout", "NoSuchUpload"}

# Once one call has waited in vain, those that clean up after it must not each wait again.
_gave_up = threading.Event()


def with_retries(action: str, url: str, work: Callable[[], T]) -> T:
    """What `work` returns, which must be safe to repeat. `action` is a verb for messages.

    Raises FileNotFoundError and FileExistsError as they are, StoreAway if the store has not come back in time, and
    StorageError for any other failure of the store.
    """
    with storage_errors(action, url):
        try:
            result = work()  # Setting up the retries would cost as much as a local read.
        except Exception as error:
            if not is_transient(error):
                raise
            result = _retry(action, url, work)
    if _gave_up.is_set():
        _gave_up.clear()
    return result


def _retry(action: str, url: str, work: Callable[[], T]) -> T:
    patience = _patience()

    def is_late(state: tenacity.RetryCallState) -> bool:
        if (state.seconds_since_start or 0) >= patience:
            _gave_up.set()
        return _gave_up.is_set()

    def before_next(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        if state.attempt_number == 1:
            log.warning("cannot %s %s (%s); trying again for up to %.0f s", action, url, _cause(error), patience)
        if _s3_code(error) in EXPIRED_KEYS:
            # A new client reads the credentials file again, which another program may have renewed.
            get_filesystem_class("s3").clear_instance_cache()

    wait, when = tenacity.wait_random_exponential(0.1, max=10), tenacity.retry_if_exception(is_transient)
    return tenacity.Retrying(retry=when, stop=is_late, wait=wait, before_sleep=before_next, reraise=True)(work)


@contextmanager
def storage_errors(action: str, url: str) -> Iterator[None]:
    """Raises as `with_retries` does, around work that cannot be repeated."""
    try:
        yield
    except Exception as error:
        number, message = getattr(error, "errno", None) or errno.EIO, f"cannot {action} {url}: {_cause(error)}"
        if is_transient(error):
            remedy = "renew the AWS keys" if _s3_code(error) in EXPIRED_KEYS else "wait until the store is back"
            raise StoreUnavailable(number, f"{message}; {remedy}, and run the same command again") from error
        if not isinstance(error, OSError) or isinstance(error, StorageError | FileNotFoundError | FileExistsError):
            raise
        if number in (errno.ENOSPC, errno.EDQUOT):
            message += "; make room, and run the same command again"
        raise StorageError(number, message) from error


def is_transient(error: BaseException) -> bool:
    """Whether the same call may well succeed later."""
    from aiohttp import ClientConnectionError, ClientPayloadError
    from botocore import exceptions as boto

    if isinstance(error, StorageError | UserError):
        return False
    if status := http_status(error):
        return status in (408, 429) or (status >= 500 and status != 501) or _s3_code(error) in PASSING_S3_CODES
    no_answer = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.CredentialRetrievalError)
    if isinstance(error, (ConnectionError, TimeoutError, ClientConnectionError, ClientPayloadError, *no_answer)):
        return True
    return isinstance(error, OSError) and error.errno in PASSING_ERRNOS


def http_status(error: BaseException) -> int | None:
    """Of the answer behind an error of s3fs or of the Hub's client, which both wrap their first error in another."""
    for response in (getattr(error, "response", None), getattr(error.__cause__, "response", None)):
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if response is not None:
            return response.status_code
    return None


def _s3_code(error: BaseException) -> str:
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code", "") if isinstance(response, dict) else ""


def _cause(error: BaseException) -> str:
    status = http_status(error)
    # Where the Hub's client wraps an answer, it words it as a fault of the network.
    source = error.__cause__ if status and not _s3_code(error) else None
    text = getattr(source or error, "strerror", None) or str(source or error) or type(error).__name__
    return f"HTTP {status}, " * bool(status) + text.strip().splitlines()[0].rstrip(".")


def _patience() -> float:
    try:
        return float(os.environ.get(PATIENCE, DEFAULT_PATIENCE))
    except ValueError:
        raise UserError(f"{PATIENCE}={os.environ[PATIENCE]} is not a number of seconds") from None
