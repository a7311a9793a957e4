"""Import paths: `package.module:Name`, `package.module.Name` and `file.py:Name`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.errors import suggest
from .errors import ConfigError

_loaded_files: dict[Path, tuple[bytes, ModuleType]] = {}


def anchored(path: str, folder: Path) -> str:
    """The import path with its file, if it names one, made absolute from `folder`."""
    file, _, name = path.rpartition(":")
    if not file.endswith(".py"):
        return path
    return f"{(folder / Path(file).expanduser()).resolve()}:{name}"


def import_object(path: str) -> Any:
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or not name or name == "py":
        raise ConfigError(f"{path!r} is no import path. Write file.py:Name or package.module:Name.")
    found: Any = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise ConfigError(f"{source} has no {part!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def import_path_of(target: Any) -> str | None:
    """The path by which a recipe can name a class or function, if there is one."""
    name = getattr(target, "__qualname__", "<none>")
    module = sys.modules.get(getattr(target, "__module__", ""))
    if "<" in name or module is None or inspect.ismethod(target):
        return None
    if module.__name__ == "__main__" or any(module is m for _, m in _loaded_files.values()):
        file = getattr(module, "__file__", None)
        return f"{Path(file).resolve()}:{name}" if file else None
    return f"{module.__name__}:{name}"


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs {error.name}, which comes with the {extra!r} extra. In a clone of "
            f"callback_trainer, run: pip install '.[{extra}]'"
        ) from error


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise ConfigError(
            f"There is no module {name!r}. Install it, or name a file as in file.py:Name."
        ) from None


def _import_file(file: Path) -> ModuleType:
    file = file.resolve()
    if not file.is_file():
        raise ConfigError(f"There is no file {file}. A recipe's files are relative to the recipe.")
    source = file.read_bytes()
    if file in _loaded_files and _loaded_files[file][0] == source:
        return _loaded_files[file][1]
    # As for a script: the file can import its neighbours, and data workers can import the file.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    name = file.stem
    if not name.isidentifier() or _belongs_to_another_file(name, file):
        name = f"recipe_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))
    _loaded_files[file] = source, module
    return module


def _belongs_to_another_file(name: str, file: Path) -> bool:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) != str(file)
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != str(file)
