import pytest
import torch

import gdn_oracle
from entry_samples import DECODE, PREFILL, harness
from harness.dataset.load import open_dataset


@pytest.mark.parametrize("name", [DECODE, PREFILL])
def test_the_official_builder_builds_our_packed_entries_and_they_run(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "fib"))
    official = pytest.importorskip("flashinfer_bench.data")
    builders = pytest.importorskip("flashinfer_bench.compile.builders")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        pytest.importorskip("harness.candidate.interpreter").patch()
    done = harness("pack", "bundled", "--definition", name, "--out", tmp_path / "s.json")
    assert (done.exit_code, done.stderr) == (0, "")
    definition = open_dataset("bundled").definitions[name]
    run = builders.TritonBuilder().build(
        official.Definition.model_validate_json(definition.model_dump_json()),
        official.Solution.model_validate_json((tmp_path / "s.json").read_text(encoding="utf-8")),
    )

    inputs = vars(gdn_oracle.make_prefill_inputs([1, 1] if name == DECODE else [5, 2]))
    if name == DECODE:
        del inputs["cu_seqlens"]
        inputs |= {key: inputs[key][:, None] for key in ("q", "k", "v", "a", "b")}
    inputs["scale"] = 0.1
    expected = (gdn_oracle.decode if name == DECODE else gdn_oracle.prefill)(**inputs)
    arguments = [inputs[key] if key == "scale" else inputs[key].to(device) for key in definition.inputs]
    outputs = [torch.full_like(inputs[key], torch.nan, device=device) for key in ("v", "state")]
    run(*arguments, *outputs)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert gdn_oracle.relative_error(actual.cpu(), wanted.cpu().view_as(actual)) < 0.01
