"""A function tool's schema is part of the prompt, so it has to be what verl would make."""

import enum
from typing import Literal, Optional

import pytest
from transformers.utils import get_json_schema

from ferl._host.agents.signatures import infer_schema
from ferl._host.compat.verl.tools.schemas import OpenAIFunctionToolSchema


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


def nothing():
    """Takes no arguments.

    And says so twice.
    """


def search(query: str, top: int = 3, exact: bool = False) -> list[str]:
    """Searches.

    Args:
        query (str): What to find, over
            two lines.
            Note: three.

        top: How many.
        exact: Whether to match case.

    Returns:
        The hits.
    """


def measure(
    size: int | float,
    unit: Unit,
    mode: Literal["a", 1],
    tags: list[str],
    extra: dict[str, int],
    pair: tuple[int, int],
    side: Optional[str] = None,  # noqa: UP045
):
    """Measures.

    Args:
        size: A number.
        unit: A unit.
        mode: A mode.
        tags: Words.
        extra: More.
        pair: Two.
        side: Which (choices: ["left", " right"])
    """


@pytest.mark.parametrize("function", [nothing, search, measure])
def test_the_schema_equals_that_of_transformers(function):
    def as_the_model_sees_it(schema):
        parsed = OpenAIFunctionToolSchema.model_validate(schema)
        return parsed.model_dump_json(exclude_unset=True, exclude_none=True)

    ours, theirs = infer_schema(function, function.__name__), get_json_schema(function)
    # verl shows the model these keys of an inferred schema.
    for parameter in theirs["function"]["parameters"]["properties"].values():
        for key in parameter.keys() - {"type", "description", "enum"}:
            del parameter[key]
    assert as_the_model_sees_it(ours) == as_the_model_sees_it(theirs)


def test_a_written_schema_keeps_every_key_of_its_parameters():
    schema = get_json_schema(measure)
    parsed = OpenAIFunctionToolSchema.model_validate(schema).model_dump(exclude_unset=True)
    assert parsed["function"]["parameters"] == schema["function"]["parameters"]
