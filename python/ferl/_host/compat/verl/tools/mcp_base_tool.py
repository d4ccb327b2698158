"""The class that verl 0.5 to 0.7 makes for each tool of an MCP server."""

from typing import Any

from ferl._host.agents.mcp_results import image_of, is_image, text_of

from .base_tool import BaseTool
from .schemas import ToolResponse


class MCPBaseTool(BaseTool):
    # Set by the host once the tool is made.
    connection: Any

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        content = await self.connection.call(self.name, parameters)
        text, metrics = self._parse_tool_result(content)
        images = [image_of(part) for part in content if self._is_shown_as_image(part)]
        return ToolResponse(text=text, image=images or None), 0.0, metrics

    def _parse_tool_result(self, content: list[Any]) -> tuple[str, dict[str, Any]]:
        """Subclasses override this to shorten or reshape a server's answer."""
        return text_of([part for part in content if not self._is_shown_as_image(part)], " "), {}

    def _is_shown_as_image(self, part: Any) -> bool:
        return self.connection.reads_images and is_image(part)
