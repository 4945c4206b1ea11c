"""Text that is safe to print. File names, ids and prompts come from the data, and a terminal obeys escape codes."""

# Control characters other than tab and newline, and those that reorder a line.
_OBEYED = (*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SPELLED = {code: chr(code).encode("unicode_escape").decode() for code in _OBEYED}


def escape_controls(text: str) -> str:
    """The text with each of those spelled out as Python spells it."""
    return text.translate(_SPELLED)
