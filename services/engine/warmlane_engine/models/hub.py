"""One commit of a Hugging Face repository, and the hub's failures in plain words."""

import fnmatch
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from warmlane_common.errors import UserError, quote
from warmlane_engine.models import cache, progress
from warmlane_engine.models.source import Repository

_LISTING_TIMEOUT_SECONDS = 30

# The library reports retries and low disk space on stderr, where a failure must be one line.
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="huggingface_hub")


class Commit:
    """Resolves the revision once, so that a push during a pull cannot mix two commits.

    Files that Hugging Face's own cache holds are linked into `folder` and not downloaded. If the
    hub is out of reach, that cache stands in for it.
    """

    def __init__(self, repository: Repository, work: Path) -> None:
        self._repository = repository
        self._outage: UserError | None = None
        try:
            self.id, self.sizes = _listing(repository)
        except cache.Interrupted as outage:
            self._outage = outage
            self.id, self.sizes = _cached_listing(repository, outage)
        self.origin = repository.name + (" in Hugging Face's cache" if self._outage else "")
        self.folder = work / self.id
        # A killed run leaves complete files, which are reused, and partial ones, which cannot be.
        cache.clear(work, keep=self.id)
        for path in list(self.folder.rglob("*")):
            if path.suffix == ".incomplete" or path.is_symlink():
                path.unlink()

    def download_matching(self, patterns: Sequence[str]) -> None:
        names = set(self.sizes)
        if self._outage:  # Or a template that was never downloaded would be left out in silence.
            with suppress(errors.CachedRepoTreeNotFoundError):
                tree = huggingface_hub.get_cached_repo_tree(self._repository.name, revision=self.id)
                names |= {file.path for file in tree}
        wanted = [name for pattern in patterns for name in fnmatch.filter(sorted(names), pattern)]
        self._download(self._link_cached(wanted))

    def download_weights(self, names: list[str]) -> None:
        """For files large enough to need room and a progress bar."""
        names = self._link_cached(names)
        if not names:
            progress.say(f"Taking {self._repository.name} from Hugging Face's cache")
            return
        needed_bytes = sum(self.sizes.get(n, 0) for n in names if not (self.folder / n).exists())
        cache.require_space(self.folder.parent, needed_bytes)
        total_bytes = progress.size_bytes(self.folder) + needed_bytes if needed_bytes else None
        with progress.watching(f"Downloading {self._repository.name}", self.folder, total_bytes):
            self._download(names)

    def _link_cached(self, names: list[str]) -> list[str]:
        """Returns the names that are left to download."""
        left = []
        for name in names:
            found = huggingface_hub.try_to_load_from_cache(
                self._repository.name, name, revision=self.id
            )
            link = self.folder / name
            # The library refuses to download a name that leads out of the folder.
            if isinstance(found, str) and link.resolve().is_relative_to(self.folder.resolve()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(Path(found).absolute())
            elif self._outage:
                raise cache.Interrupted(f"Hugging Face's cache lacks {name}, and {self._outage}")
            else:
                left.append(name)
        return left

    def _download(self, names: list[str]) -> None:
        with _explained(self._repository), disable_progress_bars():
            for name in names:
                huggingface_hub.hf_hub_download(
                    self._repository.name, name, revision=self.id, local_dir=self.folder
                )


def _listing(repository: Repository) -> tuple[str, dict[str, int]]:
    """The commit's id, and the size of each file by name."""
    with _explained(repository):
        info = huggingface_hub.model_info(
            repository.name,
            revision=repository.revision,
            files_metadata=True,
            timeout=_LISTING_TIMEOUT_SECONDS,
        )
    if not info.sha or not info.sha.isalnum():
        raise UserError(f"{constants.ENDPOINT} names no commit for {repository.name}.")
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or []}


def _cached_listing(repository: Repository, outage: UserError) -> tuple[str, dict[str, int]]:
    """Like `_listing`, for the files that Hugging Face's cache holds."""
    try:
        snapshot = Path(
            huggingface_hub.snapshot_download(
                repository.name,
                revision=repository.revision,
                local_files_only=True,
                allow_patterns=[],  # Any part of the repository may be enough.
            )
        )
    except OSError:
        raise outage from None
    sizes = {
        path.relative_to(snapshot).as_posix(): path.stat().st_size
        for path in snapshot.rglob("*")
        if path.is_file()
    }
    if not any(name.endswith((".gguf", ".safetensors")) for name in sizes):
        raise outage
    return snapshot.name, sizes


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    try:
        yield
    except errors.LocalEntryNotFoundError as error:  # It only wraps the real error.
        raise _explain(repository, error.__cause__ or error) from error
    except Exception as error:  # The HTTP and Xet clients under the library share no base class.
        raise _explain(repository, error) from error


def _explain(repository: Repository, error: BaseException) -> UserError:
    name, hub = repository.name, constants.ENDPOINT
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    match error:
        case errors.OfflineModeIsEnabled():
            return cache.Interrupted(
                f"{name} is not in the cache. Unset HF_HUB_OFFLINE to fetch it."
            )
        case errors.HFValidationError():
            return UserError(f"{name} is not a folder or a valid repository name.")
        case errors.GatedRepoError():
            return UserError(
                f"{name} is gated. Accept its terms at {hub}/{name} and set HF_TOKEN to a token "
                "of that account."
            )
        case errors.RevisionNotFoundError():
            return UserError(
                f"{name} has no revision {quote(repository.revision)}. Give a branch, tag or "
                "commit after the @."
            )
        case errors.RemoteEntryNotFoundError():
            return UserError(f"{name} lacks a file that the model needs. Try another revision.")
        # The hub answers 401 for a name that does not exist, to keep private names secret.
        case _ if status in (401, 404):
            return UserError(
                f"{name} is neither a folder nor a repository that {hub} shows you "
                f"(HTTP {status}). Check the name; if it is private, set a valid HF_TOKEN."
            )
        case _ if status == 403:
            return UserError(
                f"{hub} denies access to {name} (HTTP 403). Set HF_TOKEN to a token that may "
                "read it."
            )
        case _ if status:
            return cache.Interrupted(f"{hub} answered HTTP {status} for {name}. Try again later.")
        case OSError(errno=int(), strerror=str(cause)) if not isinstance(error, ConnectionError):
            return cache.cannot_write(cause)
        case _ if "No space left" in str(error):  # Xet's errors carry no errno.
            return cache.cannot_write("No space left on device")
    return cache.Interrupted(
        f"cannot fetch {name} from {hub}: {quote(str(error) or type(error).__name__, 120)}. "
        "Check the network and pull again."
    )
