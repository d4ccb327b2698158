"""Reads verl's plug-in files, and imports what they name."""

import difflib
import importlib.util
import inspect
import io
import json
import os
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import yaml

from .. import sources
from ..builtin import ask_driver
from ..loading import RefusalError, explain, load_module
from . import secrets

_REFERENCE = re.compile(r"\$\{([^${}]+)\}")


class _Loader(yaml.SafeLoader):
    """Has the types of verl's OmegaConf: `1e-6` is a number, and a date is text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
)


def read_text(path: str) -> str:
    try:
        return sources.read_config(path).decode("utf-8-sig")
    except UnicodeError:
        raise RefusalError(path, "is not UTF-8 text", "save it again as UTF-8") from None
    except OSError as error:
        cause = f"cannot read it: {error.strerror}"
        remedy = "check the path; a relative one starts at the working directory"
        raise RefusalError(path, cause, remedy) from None


def read_entries(path: str, key: str | None, example: str) -> list[dict[str, Any]]:
    """The mappings that a YAML file lists under `key`, or at its top."""
    try:
        document = _load(path, read_text(path))
        document = _resolve(document, document)
    except yaml.YAMLError as error:
        cause = f"this is not YAML: {' '.join(str(error).split())}"
        cause = cause.replace('in "<file>",', "at")
        raise RefusalError(path, cause, "fix the file; YAML is indented with spaces") from None
    except (LookupError, RecursionError) as error:
        cause = f"a reference has no value: {error}"
        remedy = "write ${a.key.of.this.file}, ${oc.env:NAME} or ${oc.env:NAME,default}"
        raise RefusalError(path, cause, remedy) from None
    entries = document.get(key) if key and isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        cause = f"there is no list of mappings {f'under `{key}`' if key else 'at its top'}"
        raise RefusalError(path, cause, f"write it like this: {example}")
    return entries


def _load(path: str, text: str) -> Any:
    """The driver finds mistakes as in a settings file. PyYAML builds the values, since JSON would
    lose integer keys and `.inf` on the way back."""
    if "FERL_BUILTINS_SOCKET" in os.environ:
        for problem in json.loads(ask_driver("check_yaml", json.dumps([path, text]))):
            raise RefusalError(**problem)
    # Given a stream, PyYAML quotes no line in its errors. A line may hold a secret.
    documents = yaml.load_all(io.StringIO(text), _Loader)
    return next((document for document in documents if document is not None), None)


def _resolve(value: Any, root: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolve(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item, root) for item in value]
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return _look_up(whole[1], root)
    return _REFERENCE.sub(lambda part: str(_look_up(part[1], root)), value)


def _look_up(reference: str, root: Any) -> Any:
    try:
        if reference.startswith("oc.env:"):
            name, comma, default = map(str.strip, reference[len("oc.env:") :].partition(","))
            if comma and name not in os.environ:
                return None if default == "null" else default.strip("'\"")
            secrets.note(os.environ[name], f"${{oc.env:{name}}}")
            return os.environ[name]
        value = root
        for key in reference.split("."):
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise LookupError(f"${{{reference}}}") from None
    return _resolve(value, root)


def load_once(path: str) -> ModuleType:
    """A file of several plug-ins has one set of globals, whether it is named by path or module."""
    return _loaded(path) or load_module(path)


def _loaded(path: str | None) -> ModuleType | None:
    real = os.path.realpath(path or "")
    names = {os.path.basename(path or ""), os.path.basename(real)}
    for module in tuple(sys.modules.values()):
        # Not `getattr`, which makes a lazy module import things.
        file = inspect.getattr_static(module, "__file__", None)
        is_namesake = isinstance(file, str) and os.path.basename(file) in names
        if is_namesake and os.path.realpath(str(file)) == real:
            return module
    return None


def import_named(subject: str, target: object) -> Any:
    """What `FILE.py:NAME`, `package.module:NAME` or verl's `package.module.NAME` names."""
    location, _, name = str(target).rpartition(":" if ":" in str(target) else ".")
    if not location or not name.isidentifier() or name == "py":
        remedy = "write package.module.NAME or FILE.py:NAME"
        raise RefusalError(subject, f"`{target}` names no class or function", remedy)
    if location.endswith(".py") or os.sep in location:
        module = load_once(location)
    elif spec := _find(location):
        module = _loaded(spec.origin) or load_module(f"pkg://{location}")
    else:
        remedy = f"modules are found from the working directory, {os.getcwd()}"
        if location.startswith("verl."):
            remedy = "copy the class into a file of your own; docs/agents.md lists what ferl has"
        raise RefusalError(subject, f"there is no module `{location}`", remedy)
    if callable(found := getattr(module, name, None)):
        return found
    members = vars(module).items()
    own = [key for key, value in members if getattr(value, "__module__", 0) == module.__name__]
    nearest = ", ".join(difflib.get_close_matches(name, own, n=5, cutoff=0))
    remedy = f"name one that it defines: {nearest}" if nearest else f"define `{name}`"
    raise RefusalError(subject, f"{location} has no class or function `{name}`", remedy)


def _find(module: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(module)
    except BaseException as error:  # The packages above it are imported on the way.
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        raise explain(module, "cannot import", error) from None
