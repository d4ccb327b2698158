"""VAGEN's prompt formats: the tags of a turn, and the actions between them."""

import re
from typing import Any

# `...` marks where the model writes.
_THINK, _ANSWER = "<think>...</think>", "<answer>...</answer>"
_SEES, _PREDICTS = "<observation>...</observation>", "<prediction>...</prediction>"
_REASONS = "<reasoning>...</reasoning>"
FORMATS = {
    "no_think": _ANSWER,
    "free_think": _THINK + _ANSWER,
    "wm": _SEES + _THINK + _ANSWER + _PREDICTS,
    "grounding": f"<think>{_SEES}{_REASONS}</think>{_ANSWER}",
    "worldmodeling": f"<think>{_REASONS}{_PREDICTS}</think>{_ANSWER}",
    "grounding_worldmodeling": f"<think>{_SEES}{_REASONS}{_PREDICTS}</think>{_ANSWER}",
}


def parse(
    prompt_format: str,
    response: str,
    special_token_list: list[str] | None = None,
    action_sep: str = ",",
    max_actions: int = 3,
) -> dict[str, Any]:
    """The fields of a turn, under the names that VAGEN's environments read.

    A turn with text around its tags still has its actions, but is not `format_correct`.
    """
    form = FORMATS[prompt_format]
    tags = re.findall("<.*?>", form)
    # Texts are at the even places, and tags at the odd ones.
    pieces = re.split(f"({'|'.join(tags)})", response)
    length = 2 * len(tags)
    starts = range(0, len(pieces) - length, 2)
    start = next((at for at in starts if pieces[at + 1 : at + length : 2] == tags), None)

    sections = dict.fromkeys(re.findall(r"<(\w+)>", form), "")
    is_tidy = start == 0 and len(pieces) == length + 1 and not pieces[0].strip()
    if start is not None:
        for tag, text in zip(tags, pieces[start + 2 :: 2], strict=False):
            if f"{tag}..." in form:
                for token in special_token_list or ():
                    text = text.replace(token, "")
                sections[tag[1:-1]] = text.strip()
            elif text.strip():
                is_tidy = False
    answer = sections.pop("answer")
    actions = [*filter(None, map(str.strip, answer.split(action_sep)))][:max_actions]
    sections["think"] = sections.get("think") or sections.get("reasoning", "")
    return {f"{name}_content": text for name, text in sections.items()} | {
        "llm_raw_response": response,
        "llm_response": response,
        "action_content": action_sep.join(actions),
        "actions": actions,
        "format_correct": is_tidy,
    }
