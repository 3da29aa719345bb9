"""One commit of a Hugging Face repository, and the hub's failures in plain words."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
    """Resolves the revision once, so that a push during a pull cannot mix two commits."""

    def __init__(self, repository: Repository, work: Path) -> None:
        self._repository = repository
        with _explained(repository):
            info = huggingface_hub.model_info(
                repository.name,
                revision=repository.revision,
                files_metadata=True,
                timeout=_LISTING_TIMEOUT_SECONDS,
            )
        if not info.sha or not info.sha.isalnum():
            raise UserError(f"{constants.ENDPOINT} names no commit for {repository.name}.")
        self.id = info.sha
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        self.folder = work / self.id
        # A killed run leaves complete files, which are reused, and partial ones, which cannot be.
        cache.clear(work, keep=self.id)
        for part in list(self.folder.rglob("*.incomplete")):
            part.unlink()

    def download(self, names: list[str]) -> None:
        with _explained(self._repository), disable_progress_bars():
            for name in names:
                huggingface_hub.hf_hub_download(
                    self._repository.name, name, revision=self.id, local_dir=self.folder
                )

    def download_weights(self, names: list[str]) -> None:
        """Like `download`, for files large enough to need room and a progress bar."""
        needed_bytes = sum(self.sizes.get(n, 0) for n in names if not (self.folder / n).exists())
        cache.require_space(self.folder.parent, needed_bytes)
        total_bytes = progress.size_bytes(self.folder) + needed_bytes if needed_bytes else None
        with progress.watching(f"Downloading {self._repository.name}", self.folder, total_bytes):
            self.download(names)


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
            return UserError(f"{name} is not in the cache. Unset HF_HUB_OFFLINE to fetch it.")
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
