"""Users' text in Markdown reports, read back by a real parser."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness.files.text import markdown_text, one_line
from harness.render.table import Table

PIECES = [*"\\`*_[]()<>&|~#!$@:.-+= \n\ta1", "    ", "www", "://", "&amp;", "1. ", "---"]


def parsed(text):
    table = Table([text], (), text, [text], notes=[text])
    table.add([text])
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table.markdown())


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_text_reads_back_as_written_wherever_it_stands(text):
    wanted = one_line(text).strip()
    if not wanted:
        return
    tokens = parsed(text)
    assert [token.type for token in tokens] == [token.type for token in parsed("plain")]
    for token in tokens:
        if token.type == "inline":
            assert [(c.type, c.content.replace("\u200b", "")) for c in token.children] == [("text", wanted)]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("by @team", "by @&#8203;team"),
        ("me@example.org", "me@&#8203;example.org"),
        ("https://www.example.org", r"https\://www\.example.org"),
        ("my_kernel@0123abcd", "my_kernel@0123abcd"),
        ("-1.5", "-1.5"),
    ],
)
def test_what_github_would_link_is_defused_and_the_rest_is_left(text, written):
    assert markdown_text(text) == written
