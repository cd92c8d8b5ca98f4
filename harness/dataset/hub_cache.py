"""One repository's files, downloaded into the hub client's cache in the layout that it documents.

The client's own downloads ask twice for each small file, sleep through a rate limit, compare only sizes and
leave partial files when killed. So these use its session, its token and its errors, and nothing more.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from huggingface_hub import constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm
from pydantic import Field, TypeAdapter

from harness.dataset.threads import in_threads
from harness.files.writing import replacing_bytes, write_file
from harness.schema.errors import InputError

_PLAIN_HTTP_BYTES = 50 * 10**9  # the hub serves larger files only through the client's Xet transport
_ATTEMPTS = 3  # where a connection breaks


class File(NamedTuple):
    path: str
    size: int
    blob: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")]  # its SHA-256 if Git LFS holds it, else git's id

    @property
    def sha256(self) -> str | None:
        return self.blob if len(self.blob) == 64 else None


class Damaged(Exception):
    """What arrived is not what the hub lists."""


_LISTING = TypeAdapter(list[File])


class Cache:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._folder = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"datasets/{repo}".replace(
            "/", "--"
        )

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def point(self, revision: str, commit: str) -> None:
        """What a branch or a tag means offline. A read-only cache only costs that."""
        ref = self._folder / "refs" / revision
        with suppress(OSError, InputError):
            if revision != commit and not (ref.is_file() and ref.read_bytes() == commit.encode()):
                write_file(ref, commit.encode())

    def known_listing(self, commit: str) -> list[File] | None:
        with suppress(OSError, ValueError):
            return _LISTING.validate_json((self._folder / "listings" / commit).read_bytes())
        return None

    def listing(self, commit: str) -> list[File]:
        """A commit never changes, so it is asked for once."""
        if (files := self.known_listing(commit)) is not None:
            return files
        url = f"{constants.ENDPOINT}/api/datasets/{self._repo}/tree/{commit}?recursive=true"
        entries = []
        while url:
            response = get_session().get(url, **_options())
            hf_raise_for_status(response)
            entries += [entry for entry in response.json() if entry["type"] == "file"]
            url = response.links.get("next", {}).get("url", "")
        rows = [(entry["path"], entry["size"], (entry.get("lfs") or entry)["oid"]) for entry in entries]
        files = _LISTING.validate_python(rows)
        with suppress(InputError):
            write_file(self._folder / "listings" / commit, json.dumps(rows).encode())
        return files

    def lacking(self, commit: str, files: Sequence[File]) -> list[File]:
        """Those that must be downloaded. Content that came with another commit is linked into this one."""
        absent = [file for file in files if not os.path.exists(self.snapshot(commit) / file.path)]
        return [file for file in absent if not self._link(commit, file)]

    def download(self, commit: str, files: Sequence[File]) -> None:
        """A request for each content. Whatever is finished stays, and nothing else does."""
        distinct = list({file.blob: file for file in files}.values())
        total = sum(file.size for file in distinct)
        with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            in_threads(lambda file: self._get(commit, file, bar), distinct)
        self.lacking(commit, files)

    def _get(self, commit: str, file: File, bar: tqdm) -> None:
        if file.size > _PLAIN_HTTP_BYTES:
            return self._get_through_client(commit, file)
        for left in reversed(range(_ATTEMPTS)):
            try:
                return self._stream(commit, file, bar)
            except Exception as error:
                if not left or isinstance(error, errors.HfHubHTTPError | OSError | InputError | Damaged):
                    raise

    def _stream(self, commit: str, file: File, bar: tqdm) -> None:
        url = hf_hub_url(self._repo, file.path, repo_type="dataset", revision=commit)
        with get_session().stream("GET", url, **_options()) as response:
            hf_raise_for_status(response)
            with replacing_bytes(self._folder / "blobs" / file.blob) as stream:
                digest = hashlib.sha256()
                for piece in response.iter_bytes():
                    digest.update(piece)
                    bar.update(stream.write(piece))
                    if stream.tell() > file.size:
                        break
                if stream.tell() != file.size or file.sha256 not in (None, digest.hexdigest()):
                    raise Damaged(file.path)

    def _get_through_client(self, commit: str, file: File) -> None:
        local = Path(hf_hub_download(self._repo, file.path, repo_type="dataset", revision=commit))
        with local.open("rb") as stream:
            if file.sha256 == hashlib.file_digest(stream, "sha256").hexdigest():
                return
        local.resolve().unlink()
        local.unlink(missing_ok=True)
        raise Damaged(file.path)

    def _link(self, commit: str, file: File) -> bool:
        blob, link = self._folder / "blobs" / file.blob, self.snapshot(commit) / file.path
        if not blob.is_file() or blob.stat().st_size != file.size:
            return False
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.unlink(missing_ok=True)  # one that leads nowhere
        try:
            link.symlink_to(os.path.relpath(blob, link.parent))
        except FileExistsError:  # another run was first
            pass
        except OSError:  # no links here, as on Windows
            with blob.open("rb") as source, replacing_bytes(link) as copy:
                shutil.copyfileobj(source, copy)
        return True


def _options() -> dict[str, Any]:
    return {"headers": build_hf_headers(), "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
