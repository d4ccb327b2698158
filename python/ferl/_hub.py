"""Downloads through the hub's own client, which knows the user's token, mirror and cache."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ._errors import FerlError, describe, problem

Files = Literal["configs", "weights", "dataset"]

_CONFIGS = [
    "adapter_config.json",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "base_model.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
]
_WEIGHTS = ["*.safetensors", "model.safetensors.index.json"]
# Copies of the weights in other layouts. A `*` also matches a slash.
_OTHER_WEIGHTS = ["*/*", "consolidated*"]


class Hub:
    def __init__(self) -> None:
        # Each model's snapshot, so that its weights come from the commit of its configs.
        self._snapshots: dict[str, Path] = {}

    def download(self, repository: str, files: Files, glob: str | None) -> Path:
        request: dict[str, Any] = {"repo_id": repository}
        is_long = False
        if files == "dataset":
            request.update(repo_type="dataset", allow_patterns=glob)
        elif files == "configs":
            request.update(allow_patterns=_CONFIGS)
        else:
            request.update(allow_patterns=_WEIGHTS, ignore_patterns=_OTHER_WEIGHTS)
        if snapshot := self._snapshots.get(repository):
            request.update(revision=snapshot.name)
            is_long = files == "weights" and not any(snapshot.glob("*.safetensors"))
        try:
            with _progress(f"Downloading the weights of {repository}" if is_long else None):
                folder = _fetch(request, may_be_partial=files == "configs")
        except Exception as error:
            raise _explain(repository, files, error) from None
        self._snapshots[repository] = folder
        return folder


def _fetch(request: dict[str, Any], may_be_partial: bool) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(str(snapshot_download(**request)))
    except Exception as error:
        # A cache that another library filled may lack optional files, such as `merges.txt`.
        if may_be_partial and (partial := getattr(error, "snapshot_path", None)):
            return Path(partial)
        # The client turns to its cache by itself for only some network failures.
        with contextlib.suppress(Exception):
            cached = Path(str(snapshot_download(**request, local_files_only=True)))
            if may_be_partial or any(cached.glob("*.safetensors")) or "repo_type" in request:
                return cached
        raise


@contextlib.contextmanager
def _progress(note: str | None) -> Iterator[None]:
    """Shows the client's bars only for a long download on a terminal."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if note:
        print(note, file=sys.stderr, flush=True)
    if are_progress_bars_disabled() or (note and sys.stderr.isatty()):
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def _explain(repository: str, files: Files, error: Exception) -> FerlError:
    from huggingface_hub import constants, errors

    local = "give local files" if files == "dataset" else "give the path of a local folder"
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        cause = "this is neither a folder nor a name on the hub"
        remedy = "check the path; a name on the hub has the form OWNER/NAME"
    elif isinstance(error, errors.GatedRepoError):
        cause = "this repository on the hub is gated"
        remedy = "accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        cause = "there is no such folder, and the hub has nothing of this name that you may read"
        remedy = "check the spelling; for a private repository, run `hf auth login` or set HF_TOKEN"
    elif constants.HF_HUB_OFFLINE:
        cause = f"there is no such folder, the cache lacks its {files}, and offline mode is on"
        remedy = f"unset HF_HUB_OFFLINE, or {local}"
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        cause = f"cannot write to the cache in {constants.HF_HUB_CACHE}: {error.strerror}"
        remedy = "free some disk space, or set HF_HOME to another folder"
    else:
        reason = describe(error.__cause__ or error).splitlines()[0]
        cause = f"the cache lacks its {files}, and the download failed ({reason})"
        remedy = f"check the connection and run the command again, or {local}"
    return problem(repository, cause, remedy)
