"""A dataset on the Hugging Face Hub, read through the client's own cache."""

import contextlib
import functools
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from huggingface_hub import HfApi, constants, errors, snapshot_download

from harness.dataset.hub_cache import Cache, Damaged, File
from harness.schema.errors import InputError, suggest

RECORDS = ["definitions/*", "workloads/*", "solutions/*.json"]
MAX_BLOB_BYTES = 128 * 2**30

_SPEC = re.compile(r"hf:(?://datasets/)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>\S+))?", re.ASCII)
_KNOWN = ("flashinfer-ai/mlsys26-contest", "flashinfer-ai/flashinfer-trace")
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."

log = logging.getLogger("harness")


class Hub:
    """One commit of one repository. Opening it fetches the records and no tensor file."""

    def __init__(self, spec: str) -> None:
        found = _SPEC.fullmatch(spec)
        if not found:
            remedy = "Write hf:OWNER/NAME or hf:OWNER/NAME@REVISION, like hf:flashinfer-ai/mlsys26-contest."
            raise InputError("not the name of a hub dataset", path=spec, remedy=remedy)
        self.repo: str = found["repo"]
        self._asked = spec
        self._revision: str = found["revision"] or "main"
        self._cache = Cache(self.repo)
        with self._explained():
            self._open()

    @property
    def root(self) -> Path:
        return self._cache.snapshot(self.commit)

    def locate(self, path: str) -> Path:
        """Where `path` is, or will be. Checked as text: the cache's files are links that leave the folder."""
        return self.root / _inside(path)

    def fetch_blobs(self, paths: Iterable[str]) -> None:
        """Download those that the cache lacks. One that the commit lacks is the caller's to report."""
        absent = set()
        for path in paths:
            with contextlib.suppress(InputError):
                if not os.path.exists(self.locate(path)):
                    absent.add(_inside(path))
        if not absent:
            return
        with self._explained():
            files = [self._files[path] for path in sorted(absent) if path in self._files]
            for file in files:
                if file.size > MAX_BLOB_BYTES:
                    cause = f"{file.path} is over the limit of {MAX_BLOB_BYTES >> 30} GiB a tensor file"
                    raise InputError(cause, path=self._asked, remedy="Select other workloads.")
            if files := self._cache.lacking(self.commit, files):
                total = sum(file.size for file in files)
                log.info(f"Downloading {len(files)} of {self.repo}'s tensor files ({total / 1e6:,.1f} MB)")
                self._cache.download(self.commit, files)

    def fetch_traces(self) -> None:
        try:
            with self._explained():
                self._fetch(["traces/*"])
        except InputError:
            if not (self.root / "traces").is_dir():
                raise
            log.warning(f"{self._asked} cannot be reached; using the traces in the cache")

    def file_digest(self, path: str) -> str | None:
        """The SHA-256 of a file as the hub lists it, or None if that cannot be had."""
        return self._digests.get(posixpath.normpath(path))

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        with contextlib.suppress(InputError), self._explained():
            return {path: file.sha256 for path, file in self._files.items() if file.sha256}
        return {}

    @functools.cached_property
    def _files(self) -> dict[str, File]:
        return {_inside(file.path): file for file in self._cache.listing(self.commit)}

    def _open(self) -> None:
        """A branch is recorded only once its records are here, so a failed update spoils no earlier pull."""
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            commit = HfApi().dataset_info(self.repo, revision=self._revision, timeout=timeout).sha
            if not commit or not re.fullmatch("[0-9a-f]{40}", commit):
                raise ValueError("the answer names no commit")
            self.commit: str = commit
            self._fetch(RECORDS)
            self._cache.point(self._revision, commit)
        except Exception as error:
            if not _is_passing(error) or not self._open_cached():
                raise
            if not constants.HF_HUB_OFFLINE and self.commit != self._revision:
                trouble = self._explain(error)[0] if _status(error) == 429 else "the hub is out of reach"
                log.warning(f"{trouble}; {self._asked} is the cached {self.commit[:12]}")

    def _open_cached(self) -> bool:
        try:
            folder = snapshot_download(
                self.repo,
                repo_type="dataset",
                revision=self._revision,
                allow_patterns=RECORDS,
                local_files_only=True,
            )
        except errors.LocalEntryNotFoundError:
            return False
        self.commit = Path(folder).name
        vars(self).pop("_files", None)  # they may be another commit's
        return self._cache.known_listing(self.commit) is None or not self._lacking(RECORDS)

    def _lacking(self, patterns: list[str]) -> list[File]:
        files = [file for path, file in self._files.items() if any(fnmatchcase(path, p) for p in patterns)]
        return self._cache.lacking(self.commit, files)

    def _fetch(self, patterns: list[str]) -> None:
        if files := self._lacking(patterns):
            self._cache.download(self.commit, files)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        # The client lets through its HTTP and Xet libraries' errors, whose types vary by version.
        try:
            yield
        except InputError as error:
            if error.path not in (None, self._asked):  # a file that could not be written
                error.remedy = "Free some space, or set HF_HUB_CACHE."
            raise
        except Exception as error:
            cause, remedy = self._explain(error)
            raise InputError(cause, path=self._asked, remedy=remedy) from error

    def _explain(self, error: BaseException) -> tuple[str, str]:
        while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status, endpoint = _status(error), re.sub(r"//[^/]*@", "//", constants.ENDPOINT)
        detail = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        if isinstance(error, errors.HFValidationError):
            return f"not the name of a hub dataset: {detail}", "Write hf:OWNER/NAME[@REVISION]."
        if isinstance(error, errors.GatedRepoError):
            return "this dataset is gated", f"Accept its terms at {endpoint}/datasets/{self.repo}. {_LOG_IN}"
        if isinstance(error, errors.RepositoryNotFoundError):
            remedy = suggest(self.repo, () if self.repo in _KNOWN else _KNOWN, "Check the name.")
            cause = f"{endpoint} has no such dataset, or it is private"
            return cause, f"{remedy} If it is private: {_LOG_IN}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f'there is no revision "{self._revision}"', self._revision_remedy()
        if isinstance(error, Damaged):
            cause = f"the download of {error} is damaged: its size or SHA-256 is not the hub's"
            return cause, "It was not kept. Run the command again."
        if isinstance(error, errors.HfHubHTTPError) and status == 429:
            said = error.response.headers
            wait = re.search(r"\bt=(\d+)", f"{said.get('RateLimit')} t={said.get('Retry-After')}")
            when = f"in {wait[1]} seconds" if wait else "in a few minutes"
            return (
                "the hub's rate limit was reached",
                f"Try again {when}. An account has a higher limit: {_LOG_IN}",
            )
        if status in (401, 403):
            return f"the hub refused access (HTTP {status}: {detail})", f"Check your token. {_LOG_IN}"
        if status is not None:
            return f"{endpoint} answered HTTP {status}: {detail}", "Check HF_ENDPOINT, or try again later."
        if constants.HF_HUB_OFFLINE:
            remedy = f"Run `harness dataset pull {self._asked}` once without it."
            return "the files are not in the cache, and HF_HUB_OFFLINE is set", remedy
        if isinstance(error, OSError) and error.filename:
            return f"cannot write {error.filename}: {error.strerror}", "Free some space, or set HF_HUB_CACHE."
        if "Connect" in type(error).__name__:
            cause = f"cannot reach {endpoint} ({detail}), and the files are not in the cache"
            return cause, "Check the network and HF_ENDPOINT. `harness dataset pull` fetches ahead of time."
        return f"the download broke: {detail}", "Run the command again; finished files are kept."

    def _revision_remedy(self) -> str:
        names = []
        with contextlib.suppress(Exception):  # only a hint
            refs = HfApi().list_repo_refs(self.repo, repo_type="dataset")
            names = [ref.name for ref in (*refs.branches, *refs.tags)]
        such_as = f", such as {', '.join(names[:8])}" if names else ""
        return suggest(self._revision, names, f"Name a commit, a branch or a tag{such_as}.")


def _inside(path: str) -> str:
    normal = posixpath.normpath(path)
    if PureWindowsPath(normal).anchor or normal.split("/")[0] == "..":
        remedy = "A hub dataset may only name its own files, by a path from its root."
        raise InputError(f"{path} is outside the dataset.", remedy=remedy)
    return normal


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_passing(error: Exception) -> bool:
    """An outage, as against a refusal."""
    status = _status(error)
    if isinstance(error, InputError | errors.HFValidationError):
        return False
    return status is None or status == 429 or status >= 500
