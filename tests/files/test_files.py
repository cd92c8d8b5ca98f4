import json
import os

import pytest

from dataset_samples import POINTER, definition, workload, write
from harness.files.reading import MAX_FILE_BYTES, read_model, read_text
from harness.formats.flashinfer.config import ConfigFile
from harness.formats.flashinfer.records import read_trace_file
from harness.formats.flashinfer.trace import Trace
from harness.schema.definition import Definition
from harness.schema.errors import InputError


def read_json(path):
    return read_model(path, Definition)


def fault(read, *arguments):
    with pytest.raises(InputError) as caught:
        read(*arguments)
    assert caught.value.remedy
    return caught.value


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = '{"name": "é"}\n\nlast'
    assert read_text(write(tmp_path / "a b é", text.replace("\n", newline).encode(encoding))) == text


def test_other_encodings_are_refused_not_guessed(tmp_path):
    error = fault(read_text, write(tmp_path / "a", "one\ncafé".encode("cp1252")))
    assert (error.line, error.cause) == (2, "byte 0xe9 is not UTF-8")


def test_a_bad_line_has_its_number_and_hides_no_other(tmp_path):
    good = json.dumps(workload("a\u2028b", 1), ensure_ascii=False).encode()
    lines = [good, b"", b'{"definition": ', b'"caf\xe9"', b"[]", b"\xef\xbb\xbf" + good]
    problems = []
    found = read_trace_file(write(tmp_path / "w.jsonl", b"\r\n".join(lines)), problems)
    assert {place.line: trace.workload.uuid for place, trace in found} == {1: "a\u2028b", 6: "a\u2028b"}
    assert [problem.line for problem in problems] == [3, 4, 5]
    assert problems[1].message == "byte 0xe9 is not UTF-8"


def test_faults_in_a_json_file_name_their_line(tmp_path):
    text = json.dumps(definition(), indent=2)
    line = text[: text.index('"int32"')].count("\n") + 1
    for wrong, words in (('"int33"', "inputs.offsets.dtype"), ("int32", "not valid JSON")):
        error = fault(read_model, write(tmp_path / "d.json", text.replace('"int32"', wrong)), Definition)
        assert error.line == line and words in error.cause


@pytest.mark.parametrize(
    "content, words",
    [
        ("", "empty"),
        ("[" * 100_000, "nested more than 200 levels"),
        ('"\\ud800"', "not valid JSON"),
        ("1" * 10_000, "not valid JSON"),
        (POINTER.format("0" * 64), "Git LFS pointer"),
    ],
    ids=["empty", "deep", "half a character", "long number", "pointer"],
)
def test_unreadable_json(tmp_path, content, words):
    assert words in fault(read_json, write(tmp_path / "a.json", content)).cause


@pytest.mark.parametrize(
    "read, content, line, words",
    [
        (read_json, '```json\n{"a": 1}\n```', 1, "Markdown"),
        (read_json, '{\n"éé":\u00a01}', 2, "NO-BREAK SPACE"),
        (read_json, "{\u201ca\u201d: 1}", 1, "LEFT DOUBLE QUOTATION MARK"),
        (read_json, '{"é": 1,\n}', 2, "no trailing commas"),
        (ConfigFile, "```toml\n[build]\n```", 1, "Markdown"),
        (ConfigFile, '[build]\nlanguage\u00a0= "cuda"', 2, "NO-BREAK SPACE"),
        (ConfigFile, "[build]\nlanguage = \u201ccuda\u201d", 2, "LEFT DOUBLE QUOTATION MARK"),
        (ConfigFile, "\n", None, "harness init"),
    ],
)
def test_what_came_with_pasted_text_is_named(tmp_path, read, content, line, words):
    error = fault(read, write(tmp_path / "a", content))
    assert (error.line, words in error.remedy) == (line, True)


def test_a_wrong_input_type_is_quoted_as_written(tmp_path):
    error = fault(read_model, write(tmp_path / "w.jsonl", [workload("a", 1, x={"type": None})]), Trace)
    assert error.cause.startswith("workload.inputs.x.type: should be") and error.cause.endswith("not null")


def test_a_huge_file_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path / "a.json", "{}"), MAX_FILE_BYTES * 1000)
    assert "over the limit" in fault(read_json, tmp_path / "a.json").cause


def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.json")
    assert "not a file" in fault(read_json, tmp_path / "a.json").cause


def test_another_workloads_file_is_not_suggested(tmp_path):
    write(tmp_path / "gdn_decode_qk4_v8_d128_k_last_901e5104.safetensors", "")
    error = fault(read_json, tmp_path / "gdn_decode_qk4_v8_d128_k_last_c4349ccd.safetensors")
    assert "Did you mean" not in error.remedy


def test_a_mistyped_path_suggests_the_nearest(tmp_path):
    path = write(tmp_path / "entries/kernel.json", "{}")
    assert fault(read_json, tmp_path / "entires/kernal.json").remedy == f"Did you mean {path}?"
