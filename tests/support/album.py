"""A tool that answers with a picture from the working folder. ferl loads this file as a plug-in."""

from PIL import Image
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse


@function_tool
def add(a: int, b: int) -> ToolResponse:
    """Shows one of the first three pictures.

    Args:
        a: Any number.
        b: Another.
    """
    number = (a + b) % 3
    return ToolResponse(text=f"Picture {number}.", image=[Image.open(f"{number}.png")])
