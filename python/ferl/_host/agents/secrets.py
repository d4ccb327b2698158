"""Keeps the secrets of plug-in files out of errors. The driver knows only those of the settings."""

from typing import Any

# A shorter value is a number or a word, and hiding it wherever it occurs would garble the error.
_SHORTEST = 8

_labels: dict[str, str] = {}


def note(value: object, label: str) -> None:
    """Errors will show `label` in the place of `value`."""
    if len(text := str(value).strip()) >= _SHORTEST:
        _labels.setdefault(text, label)


def note_server(server: dict[str, Any]) -> None:
    """Notes the values in an MCP server's entry that may be secrets."""
    for section in ("env", "headers"):
        for key, value in dict(server.get(section) or {}).items():
            note(value, f"<{section}.{key}>")
    note(server.get("auth_token", ""), "<auth_token>")
    address, _, query = str(server.get("url", "")).partition("?")
    note(query, "<query>")
    note(address.partition("//")[2].rpartition("@")[0], "<user>")


def hide(text: str) -> str:
    for secret in sorted(_labels, key=len, reverse=True):
        text = text.replace(secret, _labels[secret])
    return text
