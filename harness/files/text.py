"""Users' text, made safe for a terminal or for Markdown, and numbers made short."""

import html
import os
import re
import shlex
from collections.abc import Iterable, Mapping

from harness.files.redaction import without_local_paths

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKUP = re.compile(
    r"""[\\`*\[\]|~$#!]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is harmless
    | :(?=//) | (?<=www)\.        # bare links
    | ^[-+](?![^\s-])             # a list or a rule
    """,
    re.VERBOSE,
)
_NUMBERED = re.compile(r"^(\d+)([.)])(?!\S)")
_MENTION = re.compile(r"(?<![A-Za-z0-9])@|@(?=[\w\\-]+\\?\.\w)")  # or an email address; not NAME@DIGEST


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a log cannot move the cursor or recolour."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """As `printable`, for a name or a table cell."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def markdown_text(text: str) -> str:
    """As `one_line`, with no local path, and it makes no markup, link, mention or table cell on GitHub."""
    text = _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", one_line(without_local_paths(text)).strip()))
    return _MENTION.sub("@&#8203;", html.escape(text, quote=False))


def encodable(text: str) -> str:
    """A file's name or a terminal can hold bytes that are not UTF-8, and no record can. They become "?"."""
    return text.encode(errors="replace").decode()


def shell_command(words: Iterable[str]) -> str:
    """One line to paste. A word that a terminal cannot show as it is gets its bytes spelt out, as $'...'."""
    return " ".join(shlex.quote(word) if one_line(word) == word else _spelt(word) for word in words)


def _spelt(word: str) -> str:
    spelt = re.sub(rb"[^\w./-]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(word))
    return f"$'{spelt.decode()}'"


def axes_text(axes: Mapping[str, object]) -> str:
    return " ".join(f"{name}={size}" for name, size in axes.items())


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    if milliseconds < 0.9995:
        return f"{milliseconds * 1e3:.3g} µs"
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1e3:.3g} s"


def number(value: float | None, style: str = "d") -> str:
    return "-" if value is None else format(value, style)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def ratio_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 999.5 or value == 0 else f"{value:#.3g}".rstrip(".")


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last
