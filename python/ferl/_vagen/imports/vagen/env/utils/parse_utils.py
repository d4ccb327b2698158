"""A parser for each prompt format, by its name."""

from functools import partial

from ferl._vagen.formats import FORMATS, parse

PARSE_FUNC_MAP = {name: partial(parse, name) for name in FORMATS}
# These ask for states in another notation, between the same tags.
PARSE_FUNC_MAP |= {
    f"{name}_{notation}": PARSE_FUNC_MAP[name]
    for name in ("grounding", "worldmodeling", "grounding_worldmodeling")
    for notation in ("symbolic", "structured")
}
