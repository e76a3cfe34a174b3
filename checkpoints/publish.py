"""Sends a model folder to the Hub as one commit. Run again after a failure, it sends only what did not arrive."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from wamkit.checkpoints.card import card_files, card_for_hub
from wamkit.checkpoints.folder import CARD, CONFIG, PLOT, WEIGHTS, local_copy, read_model
from wamkit.checkpoints.reading import verify
from wamkit.checkpoints.tensors import TensorFiles
from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system import storage
from wamkit.configs.system.hub import REPO, cause_of, hub_name
from wamkit.configs.system.retry import http_status, with_retries

log = logging.getLogger(__name__)

Files = dict[str, bytes | str]  # each file's content or URL, by its name


class Release(NamedTuple):
    """A model folder, and where and how to publish it."""

    folder: str
    repo: str
    public: bool = False
    revision: str | None = None  # a branch
    tag: str | None = None
    results: Sequence[str] = ()  # the results files of evaluations, for the card


def check_can_publish(repo: str, public: bool = False) -> None:
    """Raises a UserError if the token or the permission to publish to `repo` is missing.

    It creates the repository, empty and private, since nothing else proves that it can be created. An existing
    public one is refused unless `public` is set.
    """
    _check_name(repo)
    with _hub_errors(repo):
        _open_repository(HfApi(), repo, public)


def files_to_send(release: Release) -> Files:
    """Returns the files of `release`: the manifest, the weights that it lists and the card, and nothing else."""
    _check_name(release.repo)
    if not storage.exists(release.folder) or hub_name(release.folder):
        raise UserError(f"{release.folder} is not a folder; give the --out of `wam export`")
    if not storage.exists(storage.join(release.folder, CONFIG)):
        raise UserError(f"{release.folder} is not a model folder; `wam export` makes one from a run or a checkpoint")
    model = read_model(release.folder)
    model.tensors()  # Opening the weights finds a file that is missing or cut short.
    plots = [PLOT] if storage.exists(model.locate(PLOT)) else []
    names = [*model.config.files, *plots, CONFIG]
    card = model.locate(CARD)
    text = storage.read_bytes(card) if storage.exists(card) else card_files(model.config)[CARD]
    results = {url: storage.read_json(url) for url in release.results}
    page = card_for_hub(text, release.repo, release.tag or release.revision, model.config, results)
    return {name: model.locate(name) for name in names} | {CARD: page}


def publish(release: Release) -> str:
    """Sends `release` to the Hub, and returns the name by which the model can be loaded."""
    files = files_to_send(release)
    api = HfApi()
    repo = release.repo
    config = read_model(release.folder).config
    revision = release.tag or release.revision
    name = f"{repo}@{revision}" if revision else repo
    with _hub_errors(repo), TemporaryDirectory(prefix="wamkit-") as scratch:
        is_new = _open_repository(api, repo, release.public)
        if is_new or not release.tag or not api.revision_exists(repo, release.tag):
            message = f"Publish the weights {config.weights_hash[:12]}"
            local_files = _verified_local_files(files, config.files, scratch)
            with_retries("publish to", repo, partial(_commit, api, release, local_files, is_new, message))
        elif read_model(f"hf://{name}").config == config:
            log.info("%s is this model already; nothing is sent", name)
        else:
            raise UserError(f"{name} is another model, and a tag never moves; give a new --tag")
        if release.public:
            api.update_repo_settings(repo, private=False)
    return name


def _check_name(repo: str) -> None:
    if not re.fullmatch(REPO, repo, re.ASCII):
        raise UserError(f"{repo} is not a Hub name; write OWNER/NAME")


def _open_repository(api: HfApi, repo: str, public: bool) -> bool:
    """Creates `repo` if need be, and returns whether it is new. A new one is private until its model is whole."""
    if not get_token():
        raise UserError(f"publishing to {repo} needs a Hub token that may write; run `hf auth login`, or set HF_TOKEN")
    try:
        api.create_repo(repo, private=True)
        return True
    except HfHubHTTPError as error:
        # A token for one repository may write to it and create none.
        status = error.response.status_code
        already_exists = status == 409 or (status == 403 and api.repo_exists(repo))
        if not already_exists:
            raise
    api.auth_check(repo, write=True)
    if not public and not api.model_info(repo).private:
        raise UserError(f"{repo} is public, so anyone could read the model; give --public, or another repository")
    return False


def _verified_local_files(files: Files, weights: Sequence[str], scratch: str) -> Files:
    """Returns `files` with local paths for their URLs, after checking every tensor of the files `weights`."""
    local = {name: item if isinstance(item, bytes) else local_copy(item, scratch) for name, item in files.items()}
    # Reading a tensor compares it with its checksum.
    verify(TensorFiles(str(local[name]) for name in weights))
    return local


@contextmanager
def _as_connection_errors() -> Iterator[None]:
    """Raises the client's network errors as ConnectionError, which `with_retries` knows to be transient."""
    try:
        yield
    except (OSError, ValueError):
        raise
    except Exception as error:  # They change class between the client's releases.
        if http_status(error):
            raise
        raise ConnectionError(cause_of(error)) from error


@_as_connection_errors()
def _commit(api: HfApi, release: Release, files: Files, is_new: bool, message: str) -> None:
    """Commits `files` and tags the commit. Each step can be repeated, and the client itself retries only some."""
    repo = release.repo
    branch = release.revision
    if branch:
        api.create_branch(repo, branch=branch, exist_ok=True)
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    stale = [] if is_new else _stale_files(api, release, files)
    deletions = [CommitOperationDelete(name) for name in stale]
    commit = api.create_commit(repo, additions + deletions, commit_message=message, revision=branch)
    if release.tag:
        api.create_tag(repo, tag=release.tag, revision=commit.oid, exist_ok=True)


def _stale_files(api: HfApi, release: Release, files: Files) -> list[str]:
    """Returns the weights and the plot of an earlier model in the repository, which `files` do not replace."""
    siblings = api.model_info(release.repo, revision=release.revision).siblings or []
    names = [sibling.rfilename for sibling in siblings if sibling.rfilename not in files]
    return [name for name in names if name == PLOT or re.fullmatch(WEIGHTS, name)]


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except (UserError, StoreUnavailable):
        raise
    except Exception as error:  # The client's network errors change class between its releases.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            remedy = "check the owner's name, and run `hf auth login` with a token that may write there"
        else:
            remedy = "run the command again; files that arrived are not sent twice"
        raise UserError(f"cannot publish to {repo} ({cause_of(cause)}); {remedy}") from None
