"""Damage each kind of file that we parse. Commands must answer with an exit status, never a traceback."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from dataset_samples import harness, harness_json, solution, trace, workload, write, write_dataset
from harness.dataset.load import open_dataset
from harness.schema.errors import InputError
from harness.solutions.resolve import resolve_entries

CONFIG = """\
[solution]
name = "mine"
definition = "scale_w8"
author = "us"

[build]
language = "python"
entry_point = "main.py::run"
destination_passing_style = false
source_dir = "python"
dependencies = ["torch"]
"""
FILES = {
    "definition": "definitions/scale/scale_w8.json",
    "workload": "workloads/scale/scale_w8.jsonl",
    "solution": "solutions/mine.json",
    "trace": "traces/mine.jsonl",
    "tensors": "blob/aaa.safetensors",
    "lock": "dataset.lock",
    "config": "entry/config.toml",
}
ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 1.5, 2**63, 10**400, float("nan"), float("inf")),
        *([], [[]], ["rows"] * 70, [0, 0], {}, {"type": []}, {"": {}}),
        *(
            "",
            " ",
            ".",
            "..",
            "/",
            "a\0b",
            "\ud800",
            "\x1b[2J",
            "é" * 300,
            "a/" * 3000,
            "::",
            "rows",
            "F4",
            "var",
        ),
    ]
)
SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def damaged_bytes(data, raw):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.sampled_from(range(len(raw) + 1)))
        cut = data.draw(st.sampled_from([0, 1, 1, 8, len(raw)]))
        filling = data.draw(st.binary(max_size=3) | st.sampled_from([b"\n", b'"', b"\\", b"\xff\xfe", b"9"]))
        raw = raw[:start] + filling + raw[start + cut :]
    return raw


def slots(value):
    for key in (
        list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from slots(value[key])


def damaged_json(data, text):
    record = json.loads(text)
    places = list(slots(record))
    holder, key = places[data.draw(st.sampled_from(range(len(places))))]
    action = data.draw(st.sampled_from(["replace", "replace", "replace", "remove", "rename"]))
    value = holder.pop(key) if action != "replace" else None
    if action == "replace":
        holder[key] = data.draw(ODD_VALUES)
    elif action == "rename" and isinstance(holder, dict):
        holder[str(data.draw(ODD_VALUES))] = value
    return json.dumps(record).encode()


def damaged(data, kind, raw):
    if data.draw(st.integers(0, 2)) == 0:
        return damaged_bytes(data, raw)
    if kind == "tensors":
        end = 8 + int.from_bytes(raw[:8], "little")
        header = damaged_json(data, raw[8:end])
        return len(header).to_bytes(8, "little") + header + raw[end:]
    if kind == "config":
        line = data.draw(st.sampled_from([line for line in raw.split(b"\n") if line]))
        return raw.replace(
            line, line.split(b"=")[0].strip(b"[]") + b"=" + json.dumps(data.draw(ODD_VALUES)).encode()
        )
    return damaged_json(data, raw)


@pytest.mark.parametrize("kind", FILES)
def test_no_damage_gives_a_traceback(tmp_path, kind):
    clean, root = (write_dataset(tmp_path / name, [workload("aaa", 2)]) for name in ("clean", "damaged"))
    write(root / FILES["solution"], solution())
    write(root / FILES["trace"], [trace()])
    write(root / FILES["config"], CONFIG)
    write(root / "entry/solution/python/main.py", solution()["sources"][0]["content"])
    assert harness("dataset", "lock", root, "--no-run", "--out", root / FILES["lock"]).exit_code == 0
    path = root / FILES[kind]
    original = path.read_bytes()
    statuses = set()

    @SEEDED
    @given(st.data())
    def attempt(data):
        path.write_bytes(damaged(data, kind, original))
        if kind == "config":
            statuses.add(resolves(path, clean))
        elif kind == "lock":
            statuses.add(harness("dataset", "diff", path, clean, "-v").exit_code)
        else:
            status, _ = harness_json("dataset", "check", root)
            statuses.add(status)
            for command in (["list", root], ["check", root], ["diff", clean, root, "-v"]):
                result = harness("dataset", *command)
                assert "\x1b" not in result.output and (status or not result.exit_code)
            if kind == "tensors" and not status:
                assert load_file(path)["x"].shape == (2, 8)

    attempt()
    assert statuses - {0} and statuses <= {0, 1, 2, 3}


def resolves(config, dataset):
    try:
        resolve_entries([str(config)], open_dataset(str(dataset)))
    except InputError:
        return 2
    return 0
