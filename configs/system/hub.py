"""Tells a Hub name from a path, and downloads from the Hugging Face Hub into its cache."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.model import WAN
from wamkit.configs.system.retry import http_status, is_transient, with_retries

log = logging.getLogger(__name__)

REPO = r"\w[\w.-]*/\w[\w.-]*"
PROBE_SECONDS = 5


class HubName(NamedTuple):
    """A repository on the Hub, and a branch, tag or commit in it."""

    repo: str
    revision: str | None


def hub_name(source: str, revision: str | None = None) -> HubName | None:
    """Returns `source` as a Hub name, or None if it is a path or a URL.

    `OWNER/NAME[@REVISION]` is a Hub name unless OWNER is a folder here. With `hf://` in front, it always is one.
    `revision` is another way to give the revision.
    """
    match = re.fullmatch(rf"(hf://)?({REPO})(?:@(.+))?", source, re.ASCII)
    if not match:
        return None
    scheme, repo, named_revision = match.groups()
    # Wan's name is a default that nobody typed, and its downloads often lie in a folder `Wan-AI`.
    local_path = source if source == WAN else source.partition("/")[0]
    if not scheme and Path(local_path).exists():
        return None
    if revision and named_revision not in (None, revision):
        raise UserError(f"{source} names another revision than {revision}; give one of them")
    return HubName(repo, revision or named_revision)


def is_folder(name: str) -> bool:
    """Returns whether `name` is a path or a URL rather than a Hub name. The folder need not exist."""
    return hub_name(name) is None


def cause_of(error: BaseException) -> str:
    """Returns the first line of one of the Hub client's long error messages."""
    lines = (getattr(error, "server_message", None) or str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def download(name: str, kind: str, patterns: Sequence[str] | None = None, offline: bool = False) -> Path:
    """Downloads a repository into the Hub cache, and returns its folder there.

    Args:
        name: `OWNER/NAME[@REVISION]`, with or without `hf://`.
        kind: `model` or `dataset`.
        patterns: Glob patterns of the files to download. By default, all files are downloaded.
        offline: Whether to look in the cache only.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    repo, _, revision = name.removeprefix("hf://").partition("@")
    options = {"revision": revision or None, "allow_patterns": list(patterns) if patterns else None}
    fetch = partial(snapshot_download, repo, repo_type=kind, local_files_only=offline, **options)
    try:
        return Path(with_retries("download", f"the {kind} {name}", fetch))
    except Exception as error:
        if isinstance(error, LocalEntryNotFoundError) and not http_status(error):
            raise UserError(
                f"the {kind} {name} is not in the Hub cache, or only in part, and the Hub is out of reach; "
                "run `wam fetch` with the same settings on a machine with internet"
            ) from None
        raise _download_error(f"the {kind} {name}", error) from None


def _download_error(what: str, error: Exception) -> Exception:
    """Returns the error to show. It takes any `error`, since the client's change class between its releases."""
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, StoreUnavailable):
        return error
    status = http_status(error)
    cause = f"the Hub answers {status}: {cause_of(error.__cause__ or error)}" if status else cause_of(error)
    is_refusal = status or isinstance(error, HFValidationError)
    remedy = "check its name, and run `hf auth login` if it is private" if is_refusal else "run the command again"
    return UserError(f"cannot download {what} ({cause}); {remedy}")


class Snapshot:
    """Downloads a Hub model's files one at a time. All come from one commit, even if the branch moves meanwhile."""

    def __init__(self, name: HubName) -> None:
        from huggingface_hub import model_info
        from huggingface_hub.errors import HfHubHTTPError

        self.repo, self.revision = name
        self.failure: str | None = None  # why the Hub cannot be used, if it cannot
        self._is_busy = False
        # A download retries for half a minute, too long to learn of a mistyped path on a node with no internet.
        try:
            model_info(self.repo, revision=self.revision, timeout=PROBE_SECONDS)
        except HfHubHTTPError as error:
            self._is_busy = is_transient(error)
            advice = "" if self._is_busy else ". If it is private, run `hf auth login`"
            self.failure = f"the Hub answers {http_status(error)}: {cause_of(error)}{advice}"
        except Exception:  # The client's network errors change class between its releases.
            self.failure = "the Hub is out of reach"

    def download(self, file: str) -> str:
        """Returns the path of `file` in the Hub cache. If the Hub does not answer, only the cache is searched."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if self._is_busy and not try_to_load_from_cache(self.repo, file, revision=self.revision):
            self.failure = None  # A busy Hub is worth waiting for when the cache lacks the file.
        name = f"{self.repo}@{self.revision}" if self.revision else self.repo
        fetch = partial(hf_hub_download, self.repo, file, revision=self.revision, local_files_only=bool(self.failure))
        try:
            path = with_retries("download", f"{file} of {name}", fetch)
        except Exception as error:
            if self.failure:
                raise UserError(f"{name} is not a folder here, nor in the Hub cache, and {self.failure}") from None
            raise _download_error(f"{file} of {name}", error) from None
        commit = Path(path).parents[file.count("/")].name
        if self.failure and commit != self.revision:
            log.warning("using the cached %s@%s, since %s", self.repo, commit, self.failure)
        self.revision = commit
        return path
