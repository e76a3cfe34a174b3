"""The one rule for storage failures: a transient one is retried for minutes, and any other is reported at once."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tenacity
from fsspec import get_filesystem_class

from wamkit.configs.errors import StorageError, StoreUnavailable, UserError

log = logging.getLogger(__name__)


# The seconds to keep retrying are read from the environment, so that every process of a job has them.
PATIENCE = "WAM_STORE_PATIENCE"
DEFAULT_PATIENCE = 300.0
# NFS, Lustre and the like report these while a server is unavailable.
TRANSIENT_ERRNOS = {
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
TRANSIENT_S3_CODES = {*EXPIRED_KEYS, "RequestTimeout", "NoSuchUpload"}

# Once one call has waited in vain, those that clean up after it must not each wait again.
_gave_up = threading.Event()


def with_retries[T](action: str, url: str, work: Callable[[], T]) -> T:
    """Calls `work`, again after each transient failure, and returns its result.

    Args:
        action: A verb for messages, such as `read`.
        url: What is worked on, for messages.
        work: The call. It must be safe to repeat.

    Raises:
        StoreUnavailable: The store did not come back in time.
        StorageError: The store failed in another way. FileNotFoundError and FileExistsError are passed on as they are.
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


def _retry[T](action: str, url: str, work: Callable[[], T]) -> T:
    patience = _patience()

    def is_out_of_time(state: tenacity.RetryCallState) -> bool:
        if (state.seconds_since_start or 0) >= patience:
            _gave_up.set()
        return _gave_up.is_set()

    def before_retry(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        if state.attempt_number == 1:
            log.warning("cannot %s %s (%s); trying again for up to %.0f s", action, url, _cause(error), patience)
        if _s3_code(error) in EXPIRED_KEYS:
            # A new client reads the credentials file again, which another program may have renewed.
            get_filesystem_class("s3").clear_instance_cache()

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=is_out_of_time,
        wait=tenacity.wait_random_exponential(0.1, max=10),
        before_sleep=before_retry,
        reraise=True,
    )
    return retrying(work)


@contextmanager
def storage_errors(action: str, url: str) -> Iterator[None]:
    """Turns failures into the errors that `with_retries` raises, around work that cannot be repeated."""
    try:
        yield
    except Exception as error:
        number = getattr(error, "errno", None) or errno.EIO
        message = f"cannot {action} {url}: {_cause(error)}"
        if is_transient(error):
            remedy = "renew the AWS keys" if _s3_code(error) in EXPIRED_KEYS else "wait until the store is back"
            raise StoreUnavailable(number, f"{message}; {remedy}, and run the same command again") from error
        if not isinstance(error, OSError) or isinstance(error, StorageError | FileNotFoundError | FileExistsError):
            raise
        if number in (errno.ENOSPC, errno.EDQUOT):
            message += "; make room, and run the same command again"
        raise StorageError(number, message) from error


def is_transient(error: BaseException) -> bool:
    """Returns whether the call that raised `error` may well succeed later."""
    from aiohttp import ClientConnectionError, ClientPayloadError
    from botocore import exceptions as boto

    if isinstance(error, StorageError | UserError):
        return False
    if status := http_status(error):
        return status in (408, 429) or (status >= 500 and status != 501) or _s3_code(error) in TRANSIENT_S3_CODES
    no_answer = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.CredentialRetrievalError)
    if isinstance(error, (ConnectionError, TimeoutError, ClientConnectionError, ClientPayloadError, *no_answer)):
        return True
    return isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of s3fs or the Hub's client, which may be wrapped in another."""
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
    first_line = text.strip().splitlines()[0].rstrip(".")
    return f"HTTP {status}, {first_line}" if status else first_line


def _patience() -> float:
    try:
        return float(os.environ.get(PATIENCE, DEFAULT_PATIENCE))
    except ValueError:
        raise UserError(f"{PATIENCE}={os.environ[PATIENCE]} is not a number of seconds") from None
