"""A program's rows, as JSON. Those with images are encoded one by one, when a batch needs them."""

import base64
import copy
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NoReturn

from ._columnar import is_columnar, without_null_fields
from ._errors import FerlError, describe, locate, problem
from ._values import CONVERT, dump, plain


class LazyRows:
    """Rows by index. Relative paths in them start at `folder`."""

    def __init__(self, name: str, rows: Any, is_columnar: bool, folder: str = "") -> None:
        self.name, self.length, self.folder = name, len(rows), folder
        self._rows, self._is_columnar = rows, is_columnar
        self._lock = threading.Lock()

    def row(self, index: int, location: str) -> str:
        with self._lock:  # Users do not expect threads, and neither does a PIL image.
            try:
                row = self._rows[index]
            except FerlError:
                raise
            except (Exception, SystemExit) as error:
                remedy = f"fix the row, or {locate(error) or 'the class and its __getitem__'}"
                raise problem(location, f"the dataset raised {describe(error)}", remedy) from None
            encoded = _encode_row(location, row, _data_uri)
        return without_null_fields(encoded) if self._is_columnar else encoded


class _HoldsFileError(Exception):
    pass


def hand_over(name: str, data: Iterable[Mapping[str, Any]]) -> str | LazyRows:
    """A pandas frame, or any iterable of mappings, as a JSON array unless a row holds a file."""
    rows = _undecoded(data)
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    is_indexed = hasattr(rows, "__getitem__")
    if isinstance(rows, str | bytes | Mapping) or not (is_indexed or isinstance(rows, Iterable)):
        raise problem(
            name,
            f"this is a {type(rows).__name__}, not a collection of rows",
            "give a list of dicts, a pandas frame or one split of a dataset; "
            "files go in data.train_files and data.val_files",
        )
    if not (is_indexed and isinstance(rows, Sized)):
        rows = list(rows)
    encoded = (_encode_row(f"{name}, row {n}", row, _give_up) for n, row in enumerate(rows, 1))
    try:
        return f"[{','.join(map(without_null_fields, encoded) if is_columnar(data) else encoded)}]"
    except _HoldsFileError:
        return LazyRows(name, rows, is_columnar(data))


def _undecoded(data: Any) -> Any:
    """A `datasets.Dataset` that gives its files as stored, unless a transform reads them."""
    datasets = sys.modules.get("datasets")
    if not (datasets and isinstance(data, datasets.Dataset)) or data.format["type"] == "custom":
        return data
    data = copy.deepcopy(data)  # The table is shared.
    features = [data.info.features]
    for feature in features:
        if isinstance(feature, dict):
            features += feature.values()
        elif isinstance(feature, list):
            features += feature
        elif hasattr(feature, "feature"):
            features.append(feature.feature)
        elif type(feature).__name__ in ("Image", "Video", "Audio"):
            feature.decode = False
    return data


def _encode_row(location: str, row: object, encode_file: Callable[[Any], str]) -> str:
    if not isinstance(row, Mapping):
        cause = f"this is a {type(row).__name__}, not a mapping"
        raise problem(location, cause, "make each row a dict of its columns")
    columns = {}
    for column, value in row.items():
        try:
            columns[str(column)] = plain(value, None, encode_file)  # NaN is pandas' missing value.
        except TypeError as error:
            cause = f"column `{column}` holds {error}"
            raise problem(location, cause, f"{CONVERT}, or drop the column") from None
        except FerlError as error:
            _, cause, remedy = error.problems[0]
            cause = f"column `{column}` has an unusable image: {cause}"
            raise problem(location, cause, remedy) from None
    return dump(columns)


def _give_up(_file: object) -> NoReturn:
    raise _HoldsFileError


def _data_uri(file: object) -> str:
    if isinstance(file, bytes):
        return "data:;base64," + base64.b64encode(file).decode()
    from ._media.images import to_uri  # Only a PIL image needs Pillow.

    # The media type tells a plug-in's process to give a PIL image again, and not bytes.
    return to_uri(file).replace("data:;", "data:image/x-pil;", 1)
