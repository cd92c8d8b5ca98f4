import json

import pytest

from entry_samples import make_dataset, make_solution, write
from harness.dataset.load import open_dataset


def line(definition, uuid, rows=1):
    return json.dumps({"definition": definition, "workload": {"uuid": uuid, "axes": {"rows": rows}}})


@pytest.mark.parametrize(
    ("prefixes", "uuids"),
    [(["w1"], ["w1"]), (["W-1"], ["w1"]), (["w"], ["w1", "w16", "w160"]), (["w1", "w16"], ["w1", "w16"])],
)
def test_a_whole_uuid_selects_itself_alone(tmp_path, prefixes, uuids):
    dataset = open_dataset(str(make_dataset(tmp_path, sizes=(1, 16, 160))))
    assert [workload.uuid for _, workload in dataset.select([], prefixes)] == uuids


@pytest.mark.parametrize(
    ("file", "text", "missed_by"),
    [
        ("workloads/scale/double.jsonl", line("absent", "w9"), []),
        ("workloads/scale/twice.jsonl", "{", []),
        ("workloads/more.jsonl", line("twice", "w9")[:-3], []),
        ("workloads/more.jsonl", line("double", "w9", -1), ["all", "w"]),
        ("workloads/more.jsonl", line("double", "x9", -1), ["all"]),
        ("workloads/more.jsonl", line("double", "w2"), ["all", "w", "w2"]),
        ("workloads/more.jsonl", "{", ["all", "w"]),
        ("workloads/scale/double.jsonl", "{", ["all", "w"]),
        ("definitions/other.json", "{", []),
        ("definitions/copy.json", '{"name": "double"}', ["all", "w", "w2"]),
        ("solutions/s.json", make_solution("s").model_dump_json()[:-1], []),
        ("traces/t.jsonl", "{", []),
    ],
)
def test_an_unreadable_record_counts_only_where_it_may_be_missed(tmp_path, file, text, missed_by):
    make_dataset(tmp_path, names=("double", "twice"))
    write(tmp_path, {file: ((tmp_path / file).read_text() if (tmp_path / file).exists() else "") + text})
    dataset = open_dataset(str(tmp_path))
    dataset.traces()
    assert len(dataset.problems) == 1
    selections = {"all": [], "w": ["w"], "w2": ["w2"]}
    assert [name for name in selections if dataset.skipped(["double"], selections[name])] == missed_by
    if file.startswith("solutions"):
        assert [len(dataset.skipped([name], solutions=True)) for name in ("double", "twice")] == [1, 0]
