"""Works with URLs, which are local paths or anything that fsspec opens. Use these functions through `storage`."""

import os
import re

from fsspec import AbstractFileSystem
from fsspec.config import conf
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import make_path_posix

from wamkit.configs.errors import UserError

# Google Cloud Storage is reported to refuse the checksums that botocore adds by default. Our files have their own.
S3_OPTIONS = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
CONNECTIONS = 32


def _refuse_typo(url: str) -> None:
    # With one slash it would be a local folder named `s3:`, and the job would seem to succeed.
    if match := re.match(r"(s3|gs|hf):(/(?!/)|//$)", url):
        raise UserError(f"{url} is not a whole URL; write {match[1]}://BUCKET/PATH")


def is_local(url: str) -> bool:
    """Returns whether `url` is a path on this machine."""
    _refuse_typo(url)
    return split_protocol(url)[0] in (None, "file", "local")


def absolute(url: str) -> str:
    """Returns the form of `url` that means the same from any working directory."""
    if not is_local(url):
        return url.rstrip("/")
    _, path = split_protocol(url)
    return make_path_posix(path).rstrip("/") or "/"


def join(url: str, *parts: str) -> str:
    """Returns `url` with `parts` added to its path."""
    return "/".join([url.rstrip("/"), *parts])


def resolved(url: str) -> str:
    """Returns the absolute form of `url` with symbolic links followed, so that one place has one name."""
    return os.path.realpath(absolute(url)) if is_local(url) else absolute(url)


def locate(url: str, connections: int | None = None) -> tuple[AbstractFileSystem, str]:
    """Returns the file system of `url` and the path in it.

    Call it in the process that reads, since s3fs does not survive a fork. `connections` is how many requests S3's
    client may have in flight, for when the default is too few.
    """
    _refuse_typo(url)
    options = {}
    if split_protocol(url)[0] == "s3":
        pool = {"max_pool_connections": connections} if connections else {}
        defaults = S3_OPTIONS | {"max_pool_connections": CONNECTIONS}
        options["config_kwargs"] = defaults | conf.get("s3", {}).get("config_kwargs", {}) | pool
    try:
        # Other processes write while we read, so a remembered listing would be wrong.
        return url_to_fs(url, use_listings_cache=False, **options)
    except (ValueError, ImportError) as error:
        raise UserError(f"cannot open {url}: {error}") from error
