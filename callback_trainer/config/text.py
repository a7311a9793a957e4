"""Text files as editors really save them."""

import codecs

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def detect_encoding(head: bytes) -> str:
    """The Unicode encoding of a file that starts with `head`."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero in every other byte of ASCII.
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > len(head[:200]) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
