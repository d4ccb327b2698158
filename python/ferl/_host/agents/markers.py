"""Keeps a message's text from becoming the tokens that mark turns, in custom loops.

It follows the driver's rule, which `docs/data.md` gives. A marker that a message spells is broken
by an escape character before the template is rendered, and restored when the text is encoded.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

_ESCAPE = "\u2bff"
_ESCAPED = re.compile(f"{_ESCAPE}({_ESCAPE}?)")
# What the model itself writes within a turn.
_ASSISTANTS = frozenset(
    f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")
)


class Markers:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        template = str(tokenizer.chat_template)
        self._markers = frozenset(
            token.content
            for token in self._added.values()
            if token.special
            or re.fullmatch(r"<\|.*\|>", token.content)
            or (re.fullmatch(r"<.*>|\[.*\]", token.content) and token.content in template)
        )

    def escape_message(self, message: Mapping[str, Any], prompt: Collection[Any]) -> Any:
        """The row's own `prompt` is taken as transformers takes it."""
        if message["role"] in ("system", "user", "assistant") and message in prompt:
            return _escape(message, _pattern(frozenset()))
        kept = _ASSISTANTS if message["role"] == "assistant" else frozenset()
        if message["role"] in ("system", "developer", "user"):
            kept = _ASSISTANTS - {token.content for token in self._added.values() if token.special}
        return {**_escape(message, _pattern(self._markers - kept)), "role": message["role"]}

    def escape(self, value: Any) -> Any:
        return _escape(value, _pattern(self._markers))

    def encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        whole = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = zip(whole["input_ids"], whole["offset_mapping"], strict=True)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (left, right) in tokens:
            if token in self._added and self._added[token].content in text[left:right]:
                ids += [*self._mended(text[start:left], stretch), token]
                stretch, start = [], right
            else:
                stretch.append(token)
        return ids + self._mended(text[start:], stretch)

    def _mended(self, text: str, ids: list[int]) -> list[int]:
        """The ids of the text between two added tokens."""
        if _ESCAPE not in text:
            return ids
        backend = self._tokenizer.backend_tokenizer
        plain = type(backend)(backend.model)  # It has no added tokens.
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        return list(plain.encode(_ESCAPED.sub(r"\1", text), add_special_tokens=False).ids)


@functools.cache
def _pattern(markers: frozenset[str]) -> re.Pattern[str]:
    """Matches the first character of a marker, and the escape character itself."""
    spelled = "|".join(map(re.escape, [_ESCAPE, *(text for text in markers if len(text) > 1)]))
    return re.compile(f"(?={spelled}).", re.DOTALL)


def _escape(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(rf"\g<0>{_ESCAPE}", value)
    if isinstance(value, Mapping):
        return {_escape(key, pattern): _escape(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, pattern) for item in value]
    return value
