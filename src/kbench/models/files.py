"""The files that define a model: which options name them, their digests, and whether they have changed."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kbench.core.documents import canonical_sha256
from kbench.core.errors import KbenchError
from kbench.core.files import file_sha256

TEXT_OPTIONS = (
    "If the model only writes there, or the value is just a word, list the option in its `text_options`."
)
# Under other names, a bare "." is more likely a separator than the current folder.
_PATH_OPTION = re.compile("path|dir|folder|file|root|weights|checkpoint|ckpt|pretrained|tokenizer|model|peft")


def named_path(text: str, option: str) -> Path | None:
    """The file or folder that an option's text names, as a shell or the model would expand it."""
    if not text.strip("/\\") or (not text.strip(".") and not _PATH_OPTION.search(option.lower())):
        return None
    spellings = (text, os.path.expandvars(os.path.expanduser(text.removeprefix("file://"))))  # noqa: PTH111
    # Path.exists raises on an over-long name, and Path.resolve would give a link its target's name.
    return next((Path(os.path.abspath(s)) for s in spellings if os.path.exists(s)), None)  # noqa: PTH100, PTH110


def with_texts(value: Any, replace: Callable[[str, str], Any], option: str = "model") -> Any:
    """A JSON value in which each text is `replace(text, option)`."""
    if isinstance(value, Mapping):
        return {name: with_texts(child, replace, name) for name, child in value.items()}
    if isinstance(value, list):
        return [with_texts(child, replace, option) for child in value]
    return replace(value, option) if isinstance(value, str) else value


def with_paths(value: Any, replace: Callable[[Path, str], Any]) -> Any:
    """A JSON value in which each text that names a file or folder is `replace(path, option)`."""
    return with_texts(
        value, lambda text, name: replace(path, name) if (path := named_path(text, name)) else text
    )


def paths_in(value: Any) -> dict[Path, str]:
    """The files and folders that a JSON value names, each with its option."""
    named: dict[Path, str] = {}
    with_paths(value, named.setdefault)
    return named


def files_under(path: Path) -> dict[str, Path]:
    """A folder's files by relative name, less hidden ones and what kbench writes. A file is its own ""."""
    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    return {file.relative_to(path).as_posix(): file for file in _walk(path, (path.resolve(),))}


def content_sha256(path: Path, digest: Callable[[Path], str] = file_sha256) -> str:
    return canonical_sha256({name: digest(file) for name, file in files_under(path).items()})


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__pycache__", "answers-v1.")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above and not _is_run_folder(path):
            yield from _walk(path, (*above, path.resolve()))


def _is_run_folder(path: Path) -> bool:
    return (path / "identity.json").is_file() and (path / "protocol.json").is_file()


@dataclass(frozen=True)
class _Seen:
    version: tuple[int, ...]
    sha256: str
    role: str


@dataclass
class Snapshot:
    """A model's files as they were when it was named. Each is hashed once."""

    seen: dict[Path, _Seen] = field(default_factory=dict)

    def add(self, file: Path, role: str) -> str:
        """The file's digest. `role` ends the message if the file changes."""
        if file not in self.seen:
            self.seen[file] = _Seen(_version(file), file_sha256(file), role)
        return self.seen[file].sha256

    def content_sha256(self, path: Path, option: str) -> str:
        role = f"It counts as part of the model, since `{option}` names it. {TEXT_OPTIONS}"
        return content_sha256(path, lambda file: self.add(file, role))

    def check(self) -> None:
        """Refuse to go on if a file has changed, since later outputs would be another model's."""
        for file, seen in self.seen.items():
            if (version := _version(file)) == seen.version or _is_log(file):
                continue
            if not version or file_sha256(file) != seen.sha256:
                raise KbenchError(
                    f"{file} changed during the run. Restore it and run the same command to resume, or start "
                    f"anew with another --output. {seen.role}"
                )
            self.seen[file] = _Seen(version, seen.sha256, seen.role)


def _version(file: Path) -> tuple[int, ...]:
    with suppress(OSError):
        stat = file.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def _is_log(file: Path) -> bool:
    """Whether this very run prints into the file."""
    with suppress(OSError):
        return any(os.path.samestat(file.stat(), os.fstat(stream)) for stream in (1, 2))
    return False
