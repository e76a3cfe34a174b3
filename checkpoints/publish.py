"""Sends a model folder to the Hub as one commit. Run again after a failure, it sends only what did not arrive."""

import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from tenacity import retry, retry_if_not_exception_type, stop_after_attempt, wait_exponential

from wamkit.checkpoints.card import card_files, card_for_hub
from wamkit.checkpoints.folder import CARD, CONFIG, PLOT, WEIGHTS, local_copy, read_model
from wamkit.checkpoints.tensors import TensorFiles
from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.configs.system.hub import REPO, cause_of, hub_name

log = logging.getLogger(__name__)

Files = dict[str, bytes | str]  # by name, a content or a URL


class Release(NamedTuple):
    folder: str
    repo: str
    public: bool = False
    revision: str | None = None  # a branch
    tag: str | None = None
    results: Sequence[str] = ()  # files of evaluations, for the card


def check_can_publish(repo: str, public: bool = False) -> None:
    """Raises UserError on a missing token or permission. Only making the repository proves that it can be made."""
    _check_name(repo)
    with _hub_errors(repo):
        _open_repository(HfApi(), repo, public)


def files_to_send(release: Release) -> Files:
    """What the manifest lists and the card, whatever else lies in the folder."""
    _check_name(release.repo)
    if not storage.exists(release.folder) or hub_name(release.folder):
        raise UserError(f"{release.folder} is not a folder; give the --out of `wam export`")
    model = read_model(release.folder)
    model.tensors()
    names = [*model.config.files, *filter(lambda name: storage.exists(model.locate(name)), [PLOT]), CONFIG]
    card = model.locate(CARD)
    text = storage.read_bytes(card) if storage.exists(card) else card_files(model.config)[CARD]
    results = {url: storage.read_json(url) for url in release.results}
    page = card_for_hub(text, release.repo, release.tag or release.revision, model.config, results)
    return {name: model.locate(name) for name in names} | {CARD: page}


def publish(release: Release) -> str:
    """Returns the name to load it by."""
    files, api, repo = files_to_send(release), HfApi(), release.repo
    config = read_model(release.folder).config
    name = "@".join(filter(None, [repo, release.tag or release.revision]))
    with _hub_errors(repo), TemporaryDirectory(prefix="wamkit-") as scratch:
        is_new = _open_repository(api, repo, release.public)
        if is_new or not release.tag or not api.revision_exists(repo, release.tag):
            message = f"Publish the weights {config.weights_hash[:12]}"
            _commit(api, release, _checked(files, config.files, scratch), is_new, message)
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
    """Whether it had to be made. A new one is private until its model is whole."""
    if not get_token():
        raise UserError(f"publishing to {repo} needs a Hub token that may write; run `hf auth login`, or set HF_TOKEN")
    try:
        api.create_repo(repo, private=True)
        return True
    except HfHubHTTPError as error:
        # A token for one repository may write to it and create none.
        if error.response.status_code != 409 and not (error.response.status_code == 403 and api.repo_exists(repo)):
            raise
    api.auth_check(repo, write=True)
    if not public and not api.model_info(repo).private:
        raise UserError(f"{repo} is public, so anyone could read the model; give --public, or another repository")
    return False


def _checked(files: Files, weights: Sequence[str], scratch: str) -> Files:
    """The files on this machine. Reading a tensor compares it with its checksum, so no damaged one is published."""
    local = {name: item if isinstance(item, bytes) else local_copy(item, scratch) for name, item in files.items()}
    deque(TensorFiles(str(local[name]) for name in weights).values(), maxlen=0)
    return local


# Each step can be repeated, and the client itself retries only some of them.
@retry(
    retry=retry_if_not_exception_type((HfHubHTTPError, ValueError, KeyboardInterrupt)),
    stop=stop_after_attempt(3),
    wait=wait_exponential(0.5),
    reraise=True,
)
def _commit(api: HfApi, release: Release, files: Files, is_new: bool, message: str) -> None:
    repo, branch = release.repo, release.revision
    if branch:
        api.create_branch(repo, branch=branch, exist_ok=True)
    there = [] if is_new else [file.rfilename for file in api.model_info(repo, revision=branch).siblings or []]
    stale = [name for name in there if name not in files and (name == PLOT or re.fullmatch(WEIGHTS, name))]
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    deletions = [CommitOperationDelete(name) for name in stale]
    commit = api.create_commit(repo, additions + deletions, commit_message=message, revision=branch)
    if release.tag:
        api.create_tag(repo, tag=release.tag, revision=commit.oid, exist_ok=True)


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The client's network errors change class between its releases.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            remedy = "check the owner's name, and run `hf auth login` with a token that may write there"
        else:
            remedy = "run the command again; files that arrived are not sent twice"
        raise UserError(f"cannot publish to {repo} ({cause_of(cause)}); {remedy}") from None
