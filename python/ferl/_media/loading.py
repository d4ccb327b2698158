"""A model's processor from transformers, built from the files of `ferl_media::ProcessorFiles`."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import describe, problem

KEY = "data.mm_processor_kwargs"

# They would change the form of the tower's inputs, or their fit to its weights.
_FIXED = {"patch_size", "temporal_patch_size", "merge_size", "image_seq_length", "device"}
_FIXED |= {"max_image_size", "crop_size", "pad_size"}
_FIXED |= {"data_format", "input_data_format", "return_tensors", "return_row_col_info"}
# They would change nothing, since the processor gets one RGB image at a time.
_FIXED |= {"do_convert_rgb", "disable_grouping"}


def load_processor(model: str, files: Mapping[str, bytes], options: Sequence[str]) -> Any:
    """The model's own code never runs, whatever its configs name."""
    from transformers import AutoProcessor

    with tempfile.TemporaryDirectory(prefix="ferl-processor-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            text = " ".join(describe(error).replace(folder, model).split())[:300]
            remedy = f"check {KEY}" if options else "download the model's files again"
            if isinstance(error, ImportError):
                remedy = f"run {sys.executable} -m pip install 'ferl[vision]'"
            raise problem(model, f"its processor does not load ({text})", remedy) from error
    if not all(getattr(processor, name, None) for name in ("image_processor", "image_token")):
        cause = f"its {type(processor).__name__} has no image processor or no image token"
        raise problem(model, cause, "add the model's preprocessor_config.json, or use another")
    _check_names(options, processor.image_processor)
    return processor


def _check_names(options: Sequence[str], image_processor: Any) -> None:
    """transformers would store an unknown option and never read it."""
    known = set(image_processor.valid_kwargs.__annotations__) - _FIXED
    for name in options:
        if name not in known:
            cause = f"is not an option that ferl can set in {type(image_processor).__name__}"
            remedy = f"remove it; the options are {', '.join(sorted(known))}"
            raise problem(f"{KEY}.{name}", cause, remedy)
