"""`data.custom_cls`: a user's dataset class as a source of rows."""

import functools
import inspect
import os
from typing import Any

from ._columnar import is_columnar
from ._errors import FerlError, describe, locate, problem
from ._host.loading import RefusalError, load_module, provide_verl
from ._rows import LazyRows
from ._values import Config

# What verl's trainer or its data loader calls on a dataset, and ferl does not. Each has its reason.
_UNCALLED_HOOKS = {
    "on_batch_end": "ferl draws rows ahead of their step, so they cannot depend on its results",
    "load_state_dict": "a checkpoint holds the position in the data, but no state of a dataset",
}


class CustomDataset(LazyRows):
    def __init__(
        self,
        path: str,
        name: str | None,
        files: list[str],
        tokenizer_folder: str,
        settings: dict[str, Any],
    ) -> None:
        dataset_class = _load_class(path, name)
        offered = {
            "data_files": files,
            "parquet_files": files,
            "tokenizer": LazyTokenizer(tokenizer_folder),
            "processor": None,
            "config": Config(settings),
            # The trainer picks the subset, as it does from files.
            "max_samples": -1,
        }
        # verl's SFT trainer calls the files by the other name.
        usual = "parquet_files" if "messages_key" in settings else "data_files"
        try:
            dataset = dataset_class(**_accepted(dataset_class, offered, usual))
            len(dataset)
        except FerlError:
            raise
        except (Exception, SystemExit) as error:
            raise problem(
                locate(error) or path,
                f"cannot make the dataset {name}: {describe(error)}",
                f"fix the class; it is given {usual}, tokenizer, processor, config and "
                "max_samples, and needs __len__ and __getitem__",
            ) from None
        for hook, reason in _UNCALLED_HOOKS.items():
            if inspect.getattr_static(dataset, hook, None) is not None:
                cause = f"the dataset {name} has `{hook}`, which would never be called: {reason}"
                raise problem(path, cause, "remove the method, and make a row depend on its index")
        holdings = getattr(dataset, "__dict__", {}).values()
        # A row does not say which file it is from, so paths start at a folder only if all share it.
        folders = {os.path.dirname(file) for file in files}
        folder = folders.pop() if len(folders) == 1 else ""
        has_tables = any(map(is_columnar, [dataset, *holdings]))
        super().__init__(f"{name}({', '.join(files)})", dataset, has_tables, folder)


class LazyTokenizer:
    """The model's tokenizer from transformers, which takes seconds to import, at its first use."""

    def __init__(self, folder: str) -> None:
        object.__setattr__(self, "_folder", folder)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        try:
            import transformers
        except ImportError:
            cause = "the class uses its tokenizer, which comes from transformers"
            raise problem("data.custom_cls", cause, "run pip install transformers") from None
        return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy probe for such names on an empty object.
            raise AttributeError(name)
        return getattr(self._tokenizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tokenizer, name, value)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._tokenizer(*arguments, **options)

    def __len__(self) -> int:
        return len(self._tokenizer)


def _load_class(path: str, name: str | None) -> Any:
    provide_verl()
    try:
        module = load_module(path)
    except RefusalError as refusal:
        raise problem(**refusal.problem) from None
    if callable(found := getattr(module, name or "", None)):
        return found
    classes = inspect.getmembers(module, inspect.isclass)
    defined = [key for key, value in classes if value.__module__ == module.__name__]
    choices = f": {', '.join(defined)}" if defined else ", after defining one"
    raise problem(
        path,
        f"there is no class `{name}`" if name else "no class is named",
        f"set data.custom_cls.name to a class in this file{choices}",
    )


def _accepted(dataset_class: Any, offered: dict[str, Any], usual: str) -> dict[str, Any]:
    """The arguments that the class names, so that one written for an older verl works too."""
    parameters = inspect.signature(dataset_class).parameters
    names = offered.keys() & parameters.keys()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        files = {"data_files", "parquet_files"}
        names |= (offered.keys() - files) | (names & files or {usual})
    return {name: offered[name] for name in names}
