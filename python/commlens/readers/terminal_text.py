"""Undoes what a terminal or a web page did to a program's output."""

import re

COLOUR = r"\x1b\[[0-9;]*[A-Za-z]"
_COLOUR = re.compile(COLOUR)


def decoded(data: bytes | bytearray) -> str:
    """Each state of a progress bar becomes a line. A test for one byte is the quickest."""
    text = data.decode(errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n") if b"\r" in data else text


def plain(text: str) -> str:
    """Takes the colours out."""
    return _COLOUR.sub("", text) if "\x1b" in text else text
