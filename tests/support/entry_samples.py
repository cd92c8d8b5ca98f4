"""A small dataset, entries for it, and stored results, for the tests of submitting and ranking."""

import json
import subprocess
import tomllib

import pytest

from dataset_samples import harness
from harness.dataset.load import open_dataset
from harness.families import settings_for
from harness.results.store import Store
from harness.schema.result import JUDGE_VERSION, Digests, Environment, Result, checks_in
from harness.schema.solution import Solution

DECODE, PREFILL = "gdn_decode_qk4_v8_d128_k_last", "gdn_prefill_qk4_v8_d128_k_last"
KERNEL = "def run(x):\n    return x * 2\n"


def git(folder, *arguments):
    command = [
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "-C",
        folder,
        *arguments,
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(repo):
    git(repo, "add", "--all")
    git(repo, "commit", "-m", "work")
    return repo


def state(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tagged(repo, tag="v1"):
    return git(repo, "ls-tree", "-r", "--name-only", tag).split("\n")


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def make_dataset(root, names=("double",), sizes=(2, 4), factor=2):
    """Each definition multiplies a matrix by `factor`; workload `wN` has N rows."""
    for name in names:
        tensor = {"shape": ["rows", "width"], "dtype": "float32"}
        definition = {
            "name": name,
            "op_type": "scale",
            "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 8}},
            "inputs": {"x": tensor},
            "outputs": {"y": tensor},
            "reference": f"def run(x):\n    return x * {factor}\n",
        }
        workloads = [
            {"uuid": f"w{n}", "axes": {"rows": n}, "inputs": {"x": {"type": "random"}}} for n in sizes
        ]
        lines = "".join(json.dumps({"definition": name, "workload": w}) + "\n" for w in workloads)
        write(
            root,
            {
                f"definitions/scale/{name}.json": json.dumps(definition),
                f"workloads/scale/{name}.jsonl": lines,
            },
        )
    return root


def config(definition="double", name="mine", **build):
    build = {
        "language": "python",
        "entry_point": "kernel.py::run",
        "destination_passing_style": False,
    } | build
    about = {"name": name, "definition": definition, "author": "Équipe 一"}
    tables = (("solution", about), ("build", build))
    return "".join(
        f"[{table}]\n"
        + "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
        for table, keys in tables
    )


def make_entry(root, sources=None, **settings):
    folder = f"solution/{settings.get('source_dir') or settings.get('language', 'python')}"
    files = {f"{folder}/{name}": text for name, text in (sources or {"kernel.py": KERNEL}).items()}
    return write(root, {"config.toml": config(**settings), **files})


def pack_officially(folder):
    """Reads the config as the starter kit does, and packs with flashinfer-bench."""
    official = pytest.importorskip("flashinfer_bench.data")
    packer = pytest.importorskip("flashinfer_bench.agents")
    tables = tomllib.loads((folder / "config.toml").read_bytes().decode())
    about = {key: tables["solution"][key] for key in ("name", "definition", "author")}
    build = {"target_hardware": ["cuda"]} | tables["build"]
    sources = folder / "solution" / build.pop("source_dir", build["language"])
    return packer.pack_solution_from_files(str(sources), official.BuildSpec(**build), **about)


def make_solution(name, definition="double", author="team", source=None):
    spec = {"language": "python", "target_hardware": ["B200"], "entry_point": "kernel.py::run"}
    return Solution(
        name=name,
        definition=definition,
        author=author,
        spec=spec | {"destination_passing_style": False},
        sources=[{"path": "kernel.py", "content": source or f"{KERNEL}# {name!r}\n"}],
    )


def make_result(dataset, solution, workload, latency_ms, *, hardware="H100", flags=None, **fields):
    """A latency of None makes a failure."""
    definition = dataset.definitions[solution.definition]
    settings = settings_for(definition, **(flags or {}))
    passed = {"verdict": "pass", "official": "PASSED", "latency_ms": latency_ms, "timer": "cupti"}
    digests = Digests(
        solution=solution.digest,
        definition=definition.digest,
        workload=dataset.workload_digest(definition, workload),
        settings=settings.digest,
    )
    return Result(
        solution=solution.name,
        definition=definition.name,
        workload=workload.uuid,
        axes=workload.axes,
        settings=settings,
        environment=Environment(device="cuda:0", hardware=hardware, libs={"torch": "2.12"}),
        digests=digests,
        checks=checks_in(settings, "cpu"),
        timestamp="2026-01-02T03:04:05+00:00",
        **(
            (passed if latency_ms else {"verdict": "fail", "official": "INCORRECT_NUMERICAL"})
            | {"judge_version": JUDGE_VERSION}
            | fields
        ),
    )


def record(root, solution, latencies, **fields):
    """Store a result for each of the first workloads."""
    dataset = open_dataset(str(root))
    with Store.open() as store, store.batch():
        for workload, latency_ms in zip(dataset.workloads[solution.definition], latencies, strict=False):
            result = make_result(dataset, solution, workload, latency_ms, **fields)
            store.add(
                result,
                solution,
                workload,
                dataset=dataset.spec,
                revision="r1",
                commit="c0ffee",
                licence="MIT",
            )


def leaderboard(root, *arguments):
    done = harness("leaderboard", "--dataset", root, "--json", *arguments)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)
