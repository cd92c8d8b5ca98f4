"""Problems in SOL-ExecBench's format: reading them, their inputs, their rule and their builds."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import toys
from harness import InputError
from harness.dataset.load import open_dataset
from harness.families import settings_for
from harness.families.tensors import Case, family_of
from harness.formats import read_solution
from harness.formats.sol_execbench.format import FORMAT
from harness.formats.sol_execbench.models import SolDefinition, SolWorkload
from harness.schema.failure import MissingTool
from harness.schema.solution import Solution

REFERENCE = """\
import torch
def make(sizes, device):
    picks = torch.randint(0, sizes["half"], (sizes["n"],), device=device)
    return {"x": torch.randn(sizes["n"], sizes["width"], dtype=torch.float64, device=device), "picks": picks}
def run(x, picks):
    low, high = x.chunk(2, dim=1)
    return {"picked": low.gather(1, picks[:, None]), "product": low * high}
"""
DEFINITION = {
    "name": "halves",
    "hf_id": "someone/model",
    "axes": {
        "n": {"type": "var"},
        "width": {"type": "const", "value": 128},
        "half": {"type": "expr", "expression": "width // 2"},
    },
    "custom_inputs_entrypoint": "make",
    "inputs": {
        "x": {"shape": ["n", "width"], "dtype": "float64"},
        "picks": {"shape": ["n"], "dtype": "int64"},
    },
    "outputs": {
        "product": {"shape": ["n", "half"], "dtype": "float64"},
        "picked": {"shape": ["n", "1"], "dtype": "float64"},
    },
    "reference": REFERENCE,
}
CUSTOM = {"x": {"type": "custom"}, "picks": {"type": "custom"}}
WORKLOADS = [
    {"uuid": "loose", "axes": {"n": 3}, "inputs": CUSTOM},
    {"uuid": "tight", "axes": {"n": 5}, "inputs": CUSTOM, "tolerance": {"max_atol": 1e-6, "max_rtol": 1e-6}},
]


def problem(folder, definition=DEFINITION, workloads=WORKLOADS):
    folder.mkdir(parents=True)
    (folder / "definition.json").write_text(json.dumps(definition))
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, workloads)))
    return folder


def solution(folder, name, sources, languages=("pytorch",), **spec):
    spec = {
        "languages": languages,
        "target_hardware": ["LOCAL"],
        "entry_point": f"{next(iter(sources))}::run",
    } | spec
    listed = [{"path": path} | ({"content": text} if text else {}) for path, text in sources.items()]
    record = {"name": name, "definition": "halves", "author": "tests", "spec": spec, "sources": listed}
    (folder / f"solution_{name}.json").write_text(json.dumps(record))
    return folder / f"solution_{name}.json"


def test_a_problem_is_judged_by_each_workloads_tolerance_and_ranked(bench, tmp_path):
    folder = problem(tmp_path / "L1" / "halves")
    (folder / "kernel.py").write_text(
        "from near import GAIN\n"
        "def run(x, picks, product, picked):\n"
        "    product.add_(x[:, :64] * x[:, 64:] * GAIN)\n"
        "    picked.copy_(x.gather(1, picks[:, None]))\n"
    )
    near = solution(folder, "near", {"kernel.py": None, "near.py": "GAIN = 1.001\n"})
    solution(folder, "by_name", {"main.py": REFERENCE}, destination_passing_style=False)
    report = bench.evaluate(near, "name:by_name", dataset=tmp_path, trials=2)
    assert [(r.solution, r.workload, r.verdict, r.official) for r in report.results] == [
        ("near", "loose", "pass", "PASSED"),
        ("by_name", "loose", "pass", "PASSED"),
        ("near", "tight", "fail", "INCORRECT_NUMERICAL"),
        ("by_name", "tight", "pass", "PASSED"),
    ]
    assert "SOL-ExecBench's rule" in str(report) and report.results[2].extra == {"rule": "sol-execbench"}
    assert "--atol" not in report.results[2].replay
    assert "atol" not in str(bench.leaderboard(dataset=tmp_path))
    assert bench.check_dataset(dataset=folder, strict=True).passed


def test_a_tree_merges_repeats_finds_tensor_files_and_places_faults(tmp_path):
    stored = {"x": {"type": "safetensors", "path": "data/set/x.safetensors", "tensor_key": "x"}}
    workloads = [*WORKLOADS, {"uuid": "stored", "axes": {"n": 2}, "inputs": stored}]
    save_file(
        {"x": torch.ones(2, 128).double()}, problem(tmp_path / "a", workloads=workloads) / "x.safetensors"
    )
    problem(tmp_path / "b", workloads=[*WORKLOADS, WORKLOADS[0] | {"tolerance": {"max_atol": -1}}])
    problem(tmp_path / "c", DEFINITION | {"reference": REFERENCE + "x = 1\n"})
    dataset = open_dataset(str(tmp_path))
    pairs = dataset.select()
    assert [workload.uuid for _, workload in pairs] == ["loose", "tight", "stored"]
    assert list(dataset.blobs(*pairs[2]).values()) == [str(tmp_path / "a" / "x.safetensors")]
    places = [(p.path.removeprefix(str(tmp_path)), p.line) for p in dataset.problems]
    assert places == [("/b/workload.jsonl", 3), ("/c/definition.json", None)]


def test_a_changed_tolerance_is_a_change_of_the_workload(bench, tmp_path):
    old = problem(tmp_path / "old")
    new = problem(tmp_path / "new", workloads=[WORKLOADS[0] | {"tolerance": {"max_atol": 1}}, WORKLOADS[1]])
    report = bench.diff_datasets(old, new, exit_code=True)
    assert report.exit_status == 1 and "tolerance" in str(report)


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("open('ran', 'w').fileno()", "not arithmetic"),
        ("widht // 2", "Did you mean width?"),
        ("half + 1", 'undeclared axis "half"'),
        ("width / n", '"width / n" is no whole number of 64 bits at width=128, n=3'),
        ("n ** n ** 999", "no whole number"),
        ("n - width", '"n - width" is -125'),
    ],
)
def test_an_expression_is_only_arithmetic(bench, tmp_path, monkeypatch, expression, said):
    monkeypatch.chdir(tmp_path)
    axes = DEFINITION["axes"] | {"half": {"type": "expr", "expression": expression}}
    report = bench.check_dataset(dataset=problem(tmp_path / "p", DEFINITION | {"axes": axes}))
    assert report.exit_status == 1 and said in str(report) and not (tmp_path / "ran").exists()


def family(inputs=None, **tolerance):
    outputs = {"y": {"shape": ["n"], "dtype": "float32"}}
    definition = SolDefinition.model_validate(
        DEFINITION | {"inputs": inputs or {}, "outputs": outputs}
    ).plain()
    workload = SolWorkload.model_validate(WORKLOADS[0] | {"tolerance": tolerance}).plain()
    return family_of(definition, settings_for(definition, workload))


@pytest.mark.parametrize(
    ("expected", "actual", "tolerance", "passes"),
    [
        ([1.0] * 2, [1.019] * 2, {}, True),  # above both limits, and below their sum
        ([1.0] * 2, [1.021] * 2, {}, False),
        ([1.0] * 200, [1.0] * 199 + [9.0], {}, True),
        ([1.0] * 200, [1.0] * 199 + [9.0], {"max_error_cap": 7}, False),
        ([1.0] * 200, [1.0] * 199 + [9.0], {"required_matched_ratio": 1}, False),
        ([1e-4] * 2, [0.0] * 2, {}, False),
        ([1.0, -math.inf], [1.0, -math.inf], {}, False),
        ([1.0, -math.inf], [1.0, -math.inf], {"allow_negative_inf": True}, True),
        ([1.0, -math.inf], [1.0, 0.0], {"allow_negative_inf": True}, False),
    ],
)
def test_official_follows_its_rule(expected, actual, tolerance, passes):
    verdict = family(**tolerance).official(Case({}, [torch.tensor(expected)]), [torch.tensor(actual)])
    assert verdict.status == ("PASSED" if passes else "INCORRECT_NUMERICAL")


def test_our_verdict_keeps_the_sum_of_the_limits_and_the_cap():
    case, off = Case({}, [torch.ones(200)]), torch.full((200,), 1.015)
    assert family().strict(case, [off]).findings == []
    assert "max_error_cap" in family(max_error_cap=0.012).strict(case, [off]).findings[0].message


@pytest.mark.parametrize(
    ("name", "description", "holds"),
    [
        ("input_layernorm_weight", "", lambda x: (x == 1).all()),
        ("norm2_bias", "", lambda x: (x == 0).all()),
        ("bias", "A causal attention mask", lambda x: (x != 0).equal(torch.ones_like(x).triu(1).bool())),
        ("pad_mask", "Binary", lambda x: x.unique().tolist() == [0, 1]),
        ("rope_cos", "", lambda x: x.abs().max() <= 1 and x.mean() > 0.5),
        ("q_rstd", "", lambda x: x.min() >= 0.1),
        ("A_cumsum", "", lambda x: (x.diff() <= 0).all()),
        ("p", "The output of a softmax", lambda x: torch.allclose(x.sum(-1), torch.ones(64))),
        ("up_proj", "", lambda x: 0.11 < x.std() < 0.14),
        ("hidden_states", "", lambda x: 0.9 < x.std() < 1.1),
    ],
)
def test_random_inputs_are_shaped_by_name_and_description(name, description, holds):
    drawer = family({name: {"shape": ["half", "half"], "dtype": "float32", "description": description}})
    assert holds(drawer.draw(name, (64, 64), torch.float32, torch.Generator().manual_seed(0)))


def test_random_float4_is_packed_along_its_last_axis():
    drawer = family({"w": {"shape": ["half", "width"], "dtype": "float4_e2m1fn_x2"}})
    assert drawer.draw("w", (64, 128), torch.float4_e2m1fn_x2, torch.Generator()).shape == (64, 64)


def test_languages_and_options_reach_the_build_and_the_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    sources = {"kernel.cu": "// empty"}
    plain = read_solution(solution(tmp_path, "a", sources, ["cuda_cpp", "cublas"]))
    tuned = read_solution(
        solution(tmp_path, "a", sources, ["cuda_cpp", "cublas"], compile_options={"cuda_cflags": ["-O1"]})
    )
    assert (tuned.spec.language, tuned.spec.binding) == ("cuda", "torch") and tuned.digest != plain.digest
    assert FORMAT.torch_options(tuned)["extra_cuda_cflags"] == [
        "-gencode=arch=compute_100a,code=sm_100a",
        "-O1",
    ]
    assert FORMAT.torch_options(plain)["extra_cuda_cflags"][1:] == []
    assert Solution.model_validate_json(tuned.model_dump_json()) == tuned
    with pytest.raises(InputError, match="cannot be mixed"):
        read_solution(solution(tmp_path, "b", sources, ["cuda_cpp", "triton"]))
    with pytest.raises(InputError, match="leaves the solution's folder"):
        read_solution(solution(tmp_path, "c", {"../outside.py": None}))


def test_a_missing_toolchain_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.formats.sol_execbench.format.find_spec", lambda _: None)
    with pytest.raises(MissingTool, match="pip install cuda-tile"):
        FORMAT.prepare_build(
            read_solution(solution(tmp_path, "a", {"k.py": "x = 1"}, ["cutile"])), True, lambda: tmp_path
        )


def test_official_records_gain_no_key():
    definition = toys.doubling()
    records = definition, toys.workload(n=1), toys.solution("x = 1", definition), settings_for(definition)
    text = "".join(record.model_dump_json() for record in records)
    assert [
        word for word in ("sol_", "languages", "compile_options", "expression", "custom") if word in text
    ] == []


def test_a_broken_problem_in_a_tree_counts_only_against_itself(tmp_path):
    problem(tmp_path / "halves")
    problem(tmp_path / "other", {"name": "other"})
    dataset = open_dataset(str(tmp_path))
    assert (len(dataset.problems), dataset.skipped(["halves"])) == (1, [])
    with pytest.raises(InputError, match='the definition "other" cannot be read'):
        dataset.definition("other")


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        ({"tolerance": {"max_abs_tol": 0}}, "max_abs_tol"),
        ({"tolerances": {}}, "tolerances"),
        ({"max_atol": 0}, "max_atol"),
    ],
)
def test_a_tolerance_that_has_no_effect_is_named_once(tmp_path, caplog, extra, key):
    open_dataset(str(problem(tmp_path / "sound")))
    assert caplog.messages == []
    open_dataset(str(problem(tmp_path / "halves", workloads=[w | extra for w in WORKLOADS])))
    (warning,) = caplog.messages
    assert f'workload.jsonl:1: the key "{key}" has no effect' in warning


@pytest.mark.parametrize(
    "names",
    [
        {"definition.json": "defintion.json"},
        {"definition.json": "Definition.JSON", "workload.jsonl": "workloads.jsonl"},
        {"definition.json": "notes.txt"},
        {"workload.jsonl": "workloads.jsonl"},
    ],
)
def test_a_misspelt_problem_in_a_tree_is_named(tmp_path, names):
    problem(tmp_path / "L1/halves")
    folder = problem(tmp_path / "L1/other", DEFINITION | {"name": "other"})
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/settings.json").touch()
    for old, new in names.items():
        (folder / old).rename(folder / new)
    dataset = open_dataset(str(tmp_path))
    assert [fault.path for fault in dataset.problems] == [str(folder / next(iter(names)))]
    assert len(dataset.workloads["halves"]) == 2
