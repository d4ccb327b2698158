"""The base class of users' `data.custom_cls` datasets."""

import base64
import copy
import importlib
import json
from typing import Any


class RLHFDataset:
    """Reads the files into `dataframe`. The trainer samples, filters and tokenises the rows."""

    def __init__(
        self,
        data_files: str | list[str],
        tokenizer: Any,
        config: Any,
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.tokenizer = tokenizer
        self.config = config
        self.processor = processor
        self.max_samples = max_samples
        self.prompt_key = config.get("prompt_key") or "prompt"
        self.image_key = config.get("image_key") or "images"
        self.video_key = config.get("video_key") or "videos"
        self.max_prompt_length = config.get("max_prompt_length")
        self.truncation = config.get("truncation")
        self.filter_overlong_prompts = config.get("filter_overlong_prompts")
        self.apply_chat_template_kwargs = config.get("apply_chat_template_kwargs", {})
        self.shuffle = config.get("shuffle")
        self.seed = config.get("seed")
        self.num_workers = None
        self._download()
        self._read_files_and_tokenize()

    def _download(self, use_origin_parquet: bool = False) -> None:
        """The files are local. A subclass may fetch others, and put them in `data_files`."""

    def _read_files_and_tokenize(self) -> None:
        """`dataframe` is a `datasets.Dataset` if that library is installed, or else a list."""
        from ferl._native import read_rows

        text = read_rows(self.data_files, [self.image_key, self.video_key])
        rows = json.loads(text, object_hook=_with_bytes)
        try:
            datasets = importlib.import_module("datasets")
        except ImportError:
            self.dataframe: Any = rows
        else:
            columns = dict.fromkeys(column for row in rows for column in row)
            table = {column: [row.get(column) for row in rows] for column in columns}
            self.dataframe = datasets.Dataset.from_dict(table)
        self.dataframe = self.maybe_filter_out_long_prompts(self.dataframe)

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        """Changes nothing: the trainer applies `data.filter_overlong_prompts` to the final rows."""
        return dataframe

    def _build_messages(self, example: dict[str, Any], key: str | None = None) -> Any:
        return example[key or self.prompt_key]

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, item: int) -> dict[str, Any]:
        # Subclasses change the row that they get, which must not reach the next epoch.
        row = copy.deepcopy(dict(self.dataframe[item]))
        row["raw_prompt"] = self._build_messages(row)
        row["extra_info"] = row.get("extra_info") or {}
        return row


def _with_bytes(cell: dict[str, Any]) -> dict[str, Any]:
    """An `Image` cell with its file as Parquet stores it."""
    file, scheme = cell.get("bytes"), "data:;base64,"
    if isinstance(file, str) and file.startswith(scheme):
        cell["bytes"] = base64.b64decode(file.removeprefix(scheme))
    return cell
