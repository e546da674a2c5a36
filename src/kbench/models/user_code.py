"""A user's own model code: finding it, hashing it and loading it, here or on a worker."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from kbench.core.errors import KbenchError, choices

# What each model's file was seen to import, beyond what its statements name. A second load in one process
# would not show it again.
_seen_imports: dict[Path, set[Module]] = {}
_loaded_at: dict[Path, int] = {}  # The time of each module's file when it was imported.


@dataclass(frozen=True)
class Module:
    root: Path  # The folder from which it is imported.
    path: Path

    @property
    def name(self) -> str:
        return self.path.relative_to(self.root).as_posix()

    @property
    def dotted(self) -> str:
        return ".".join(PurePosixPath(self.name).with_suffix("").parts).removesuffix(".__init__")


@dataclass(frozen=True)
class UserCode:
    """The model's file and the user's modules beside it that it imports, by their paths under `root`."""

    root: Path
    entry: str
    sources: Mapping[str, bytes]
    attribute: str
    module: str | None = None  # The dotted name, unless it was given as a file.

    def imported(self) -> dict[str, Path]:
        """The user's own modules that the model imports, wherever they live. Complete once it is built."""
        entry = self.root / self.entry
        modules = _reached([Module(self.root, entry), *_seen_imports.get(entry, ())], self.root, self.module)
        return {module.name: module.path for module in modules if module.path != entry}

    def load(self) -> Any:
        # First on the path, or another model's folder could supply a module of the same name.
        if not self.module or str(self.root) not in sys.path:
            sys.path[:] = [str(self.root), *(folder for folder in sys.path if folder != str(self.root))]
        self._forget_stale()
        with self.watching_imports():
            module = importlib.import_module(self.module) if self.module else self._run_file()
        self._note(value for value in vars(module).values() if isinstance(value, ModuleType))
        try:
            return functools.reduce(getattr, self.attribute.split("."), module)
        except AttributeError:
            own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
            raise KbenchError(
                f"{self.entry} has no {self.attribute!r}. {choices(self.attribute, own)}"
            ) from None

    @contextmanager
    def watching_imports(self) -> Iterator[None]:
        before = set(sys.modules)
        yield
        self._note(module for name, module in [*sys.modules.items()] if name not in before)

    def _note(self, modules: Iterable[ModuleType]) -> None:
        for module in modules:
            spec = getattr(module, "__dict__", {}).get("__spec__")
            # Libraries generate private modules in temporary folders.
            if spec and not spec.name.startswith("_") and (own := _module_of(spec)) and _is_users(own):
                _seen_imports.setdefault(self.root / self.entry, set()).add(own)
                _loaded_at.setdefault(own.path, own.path.stat().st_mtime_ns)

    def _forget_stale(self) -> None:
        """What runs must be what is hashed, also in a notebook that imported an earlier version."""
        importlib.invalidate_caches()
        entry = self.root / self.entry
        modules = _reached([Module(self.root, entry), *_seen_imports.pop(entry, ())], self.root, self.module)
        stale = any(map(_is_stale, modules))
        for module in modules:
            # Python would take byte code for current after an edit within the same second.
            compiled = Path(importlib.util.cache_from_source(str(module.path)))
            with suppress(OSError):
                if compiled.stat().st_mtime_ns <= module.path.stat().st_mtime_ns:
                    compiled.unlink()
            if module.path == entry and not self.module:
                continue
            if stale or (module.root == self.root and not self.module):
                sys.modules.pop(module.dotted, None)
                _loaded_at.pop(module.path, None)
            elif module.dotted in sys.modules:
                _seen_imports.setdefault(entry, set()).add(module)

    def _run_file(self) -> ModuleType:
        module = ModuleType(f"kbench_model_{PurePosixPath(self.entry).stem}")
        module.__file__ = str(self.root / self.entry)
        sys.modules[module.__name__] = module
        exec(compile(self.sources[self.entry], module.__file__, "exec", dont_inherit=True), vars(module))
        return module


def from_file(path: Path, attribute: str) -> UserCode:
    if not path.is_file():
        raise KbenchError(f"{path}: no such model file.")
    return _code(Module(path.resolve().parent, path.resolve()), attribute, None)


def from_module(name: str, attribute: str) -> UserCode:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None or (entry := _module_of(spec)) is None:
        raise KbenchError(
            f"No module {name!r} can be imported. For a file, write path/to/file.py:{attribute}."
        )
    return _code(entry, attribute, name)


def _code(entry: Module, attribute: str, dotted: str | None) -> UserCode:
    beside = [module for module in _reached([entry], entry.root, dotted) if module.root == entry.root]
    return UserCode(entry.root, entry.name, {m.name: m.path.read_bytes() for m in beside}, attribute, dotted)


def _module_of(spec: ModuleSpec) -> Module | None:
    if not (spec.has_location and spec.origin and (path := Path(spec.origin)).is_file()):
        return None
    path, depth = path.resolve(), spec.name.count(".") + (spec.submodule_search_locations is not None)
    return Module(path.parents[min(depth, len(path.parents) - 1)], path)


def _reached(starts: Iterable[Module], root: Path, dotted: str | None) -> list[Module]:
    """The modules, and those of the user's own that their import statements lead to."""
    reached: dict[Path, Module] = {}
    roots_of = functools.cache(functools.partial(_roots, root, dotted))
    queue = list(starts)
    for module in queue:
        if module.path in reached or not module.path.is_file():
            continue
        reached[module.path] = module
        package = PurePosixPath(module.name).parts[:-1]
        for parts in filter(None, (package, *_imports(module.path, package))):
            for folder in roots_of(parts[0]):
                for stem in (folder.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)):
                    queue += [
                        Module(folder, stem.with_name(f"{stem.name}.py")),
                        Module(folder, stem / "__init__.py"),
                    ]
    return list(reached.values())


def _roots(root: Path, dotted: str | None, top: str) -> list[Path]:
    """The folders from which a top-level name may be imported, if it is the user's own. Nothing is run."""
    if top == "kbench":
        return []
    # An installed package's neighbours are libraries, which provenance records by version.
    beside = not dotted or top == dotted.partition(".")[0] or _is_users(Module(root, root / top))
    if beside and ((root / f"{top}.py").is_file() or (root / top / "__init__.py").is_file()):
        return [root]
    finders = () if top in sys.stdlib_module_names else sys.meta_path
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    places = (
        [] if spec is None else spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
    )
    own = (Module(Path(place).resolve().parent, Path(place).resolve()) for place in places if place)
    return [root] * beside + [module.root for module in own if _is_users(module)]


def _is_users(module: Module) -> bool:
    """Neither kbench, nor Python's own, nor a library that was installed from an index or an archive."""
    top = module.name.partition("/")[0]
    if {"site-packages", "dist-packages"} & set(module.root.parts):
        return top != "kbench" and top.removesuffix(".py") in _installed_from_folders(module.root)
    return top != "kbench" and not module.root.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


@functools.cache
def _installed_from_folders(site: Path) -> set[str]:
    """The top-level names of what `pip install FOLDER` put there."""
    local = (f.parent for f in site.glob("*.dist-info/direct_url.json") if b'"dir_info"' in f.read_bytes())
    files = (file for folder in local for file in metadata.PathDistribution(folder).files or ())
    return {file.parts[0].removesuffix(".py") for file in files}


def _is_stale(module: Module) -> bool:
    """Whether its name is imported already, from another file or from before the last edit."""
    if (file := getattr(sys.modules.get(module.dotted), "__file__", None)) is None:
        return False
    if Path(file).resolve() != module.path.resolve():
        return True
    if module.path in _loaded_at:
        return _loaded_at[module.path] != module.path.stat().st_mtime_ns
    import psutil

    return bool(module.path.stat().st_mtime >= psutil.Process().create_time())


def _imports(path: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError):  # Compiled, or broken: if it is imported, Python says so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, alias.name) for alias in node.names)
