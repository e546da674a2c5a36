"""Pinned data files: found on disk or downloaded, whole or not at all, and checked against their SHA-256."""

import functools
import logging
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kbench.core import shipped
from kbench.core.errors import KbenchError, choices
from kbench.core.files import PARTIAL, file_sha256, replacing, sha256
from kbench.core.progress import Progress
from kbench.core.protocol import Protocol
from kbench.core.redaction import redacted

TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 2**16
_HASHED_ONCE_BYTES = 2**26
log = logging.getLogger(__name__)


def cache_home() -> Path:
    import platformdirs

    return Path(os.environ.get("KBENCH_CACHE") or platformdirs.user_cache_dir("kbench", appauthor=False))


def source_path(protocol: Protocol, name: str, data_dir: Path | None) -> Path:
    """The checked local file of one of the protocol's `sources`, downloaded if it is nowhere on disk."""
    if path := local_path(protocol, name, data_dir):
        return path
    source = protocol.sources[name]
    place = data_dir / source["path"] if data_dir else f"DIR/{source['path']}, for --data-dir DIR"
    if "url" not in source:
        raise KbenchError(
            f"{protocol.origin}: sources.{name}: {source['path']} is not beside the protocol or in the "
            f"current folder. Correct the path, or save the file as {place}."
        )
    try:
        return download(source, cache_home())
    except DownloadError as error:
        raise KbenchError(
            f"Cannot download {redacted(source['url'])}: {error}. Run the command again, or get the file "
            f"another way and save it as {place}."
        ) from None


def local_path(protocol: Protocol, name: str, data_dir: Path | None) -> Path | None:
    """As `source_path`, but None where that would download."""
    if name not in protocol.sources:
        raise KbenchError(
            f"{protocol.origin}: sources: there is no {name!r}. {choices(name, protocol.sources)}"
        )
    source = protocol.sources[name]
    pin = source.get("sha256")
    if path := _own_copy(protocol, source, data_dir):
        if pin and (got := _digest(path)) != pin:
            cure = (
                f"Replace it with {redacted(source['url'])}, or remove it and kbench downloads that."
                if "url" in source
                else "Restore the file or, if you meant to change it, run `kbench protocol freeze` again."
            )
            raise KbenchError(f"{path}: has SHA-256 {got}, but {protocol.id} pins {pin}. {cure}")
        return path
    # A checksum says that it is the same file, whatever folders its path names.
    if pin and data_dir and _is_file(flat := data_dir / Path(source["path"]).name) and _digest(flat) == pin:
        return flat
    if "url" in source and _is_file(fetched := download_path(source, cache_home())):
        if not pin or _digest(fetched) == pin:
            return fetched
        log.warning("%s is corrupt, so it is downloaded again.", fetched)
    return None


def pin_sources(protocol: Protocol, target: Path, data_dir: Path | None, download: bool = True) -> Protocol:
    """For a suite's `freeze`: the protocol as it will stand at `target`, less its tasks' digests.

    A source without a URL is the user's own: it is hashed anew, and its path is made to lead from `target`.
    One with a URL keeps its checksum. If it has none, it gets one, unless that needs a download that
    `download` forbids.
    """
    draft = protocol.unpinned()
    for name, source in draft.document.get("sources", {}).items():
        if "url" not in source:
            source.pop("sha256", None)
        if "sha256" in source or not (download or "url" not in source or local_path(draft, name, data_dir)):
            continue
        path = source_path(draft, name, data_dir)
        source["sha256"] = _digest(path)
        if "url" not in source and path != (data_dir or target.parent) / source["path"]:
            try:
                folder = os.path.relpath(path.parent.resolve(), target.parent.resolve())
                source["path"] = Path(folder, path.name).as_posix()
            except ValueError:  # On Windows, no relative path leads to another drive.
                source["path"] = path.resolve().as_posix()
    return Protocol(draft.document, target)


def _own_copy(protocol: Protocol, source: Mapping[str, str], data_dir: Path | None) -> Path | None:
    # A user's own file must not be shadowed by a namesake in the folder that KBENCH_DATA names.
    nearest = (data_dir, protocol.origin.parent) if "url" in source else (protocol.origin.parent, data_dir)
    folders = (*nearest, shipped.BENCHMARKS, Path())
    paths = [folder / source["path"] for folder in folders if folder]
    if source["path"].startswith("../"):  # During `freeze`, the protocol's folder may not exist yet.
        paths.append(Path(os.path.realpath(protocol.origin.parent / source["path"])))
    return next(filter(_is_file, paths), None)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on an over-long name.


def _digest(path: Path) -> str:
    try:
        stat = path.stat()
        if stat.st_size < _HASHED_ONCE_BYTES:
            return file_sha256(path)
        return _large_digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError as error:
        raise KbenchError(f"{path}: cannot read: {error.strerror}.") from None


@functools.cache
def _large_digest(path: Path, *_version: int) -> str:
    return file_sha256(path)


class DownloadError(Exception):
    """Why a file did not arrive, as a clause."""


def download_path(source: Mapping[str, str], home: Path) -> Path:
    # A protocol's text never chooses where kbench writes. Its suffix is kept, since readers go by it.
    name = re.sub(r"[^\w.+-]", "_", Path(source["path"]).name, flags=re.ASCII)[-100:].strip(".")
    return home / "data" / sha256(source["url"].encode(errors="replace"))[:16] / (name or "file")


def download(source: Mapping[str, str], home: Path, most_bytes: float = math.inf) -> Path:
    import filelock
    import pooch
    import requests

    path, pin = download_path(source, home), source.get("sha256")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.parent / ".lock").acquire()
    except OSError as error:
        raise DownloadError(f"cannot write to {path.parent} ({error.strerror}; set KBENCH_CACHE)") from None
    with lock:
        if path.is_file() and (not pin or file_sha256(path) == pin):
            return path  # Another run fetched it while this one waited.
        for leftover in path.parent.glob(f".*{PARTIAL}"):
            with suppress(OSError):
                leftover.unlink()
        log.info("Downloading %s to %s", redacted(source["url"]), path)
        with replacing(path) as scratch, Progress(path.name, "bytes") as progress:
            transfer = _Transfer(progress, most_bytes)
            fetch = pooch.HTTPDownloader(transfer, _CHUNK_BYTES, timeout=TIMEOUT_SECONDS)
            try:
                fetch(source["url"], str(scratch), None)
            except requests.HTTPError as error:
                raise DownloadError(
                    f"the server answered {getattr(error.response, 'status_code', '')}"
                ) from None
            except (requests.RequestException, ValueError) as error:
                if transfer.total < 0:
                    raise DownloadError(f"no connection ({type(error).__name__})") from None
                raise DownloadError(f"it was cut short after {scratch.stat().st_size:,} bytes") from None
            if scratch.stat().st_size < transfer.total:
                raise DownloadError(f"it was cut short after {scratch.stat().st_size:,} bytes")
            if pin and (got := file_sha256(scratch)) != pin:
                raise DownloadError(f"what came has SHA-256 {got}, but {pin} is pinned")
    return path


@dataclass
class _Transfer:
    """What pooch reports to. It sets the total once the server answers."""

    progress: Progress
    most: float
    total: int = -1

    def update(self, size: int) -> None:
        self.progress.total = self.total or None
        self.progress.advance(size)
        if self.total > self.most or (not self.total and self.progress.done > self.most):
            raise DownloadError(f"it is larger than the limit of {self.most:,} bytes")

    def reset(self) -> None:
        self.progress.done = 0

    def close(self) -> None:
        pass
