"""OpenAI's description of a tool, and a tool's response."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field


class OpenAIFunctionPropertySchema(BaseModel, extra="allow"):
    """Other keys of JSON Schema, such as `items`, reach the model too."""

    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(BaseModel, extra="allow"):
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = Field(
        default=OpenAIFunctionParametersSchema(type="object", properties={})
    )
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class OpenAIFunctionParsedSchema(BaseModel):
    """A call whose arguments are still JSON text."""

    name: str
    arguments: str


class OpenAIFunctionCallSchema(BaseModel):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_openai_function_parsed_schema(
        cls, parsed_schema: OpenAIFunctionParsedSchema
    ) -> tuple["OpenAIFunctionCallSchema", bool]:
        """The call, and whether its arguments were left out for not being a JSON object."""
        name = parsed_schema.name
        try:
            return cls(name=name, arguments=json.loads(parsed_schema.arguments)), False
        except ValueError:
            return cls(name=name, arguments={}), True


class OpenAIFunctionToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: OpenAIFunctionCallSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)
