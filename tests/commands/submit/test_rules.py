import pytest

from entry_samples import KERNEL, make_entry, write
from harness.dataset.load import open_dataset
from harness.solutions.pack import pack_config
from harness.solutions.resolve import resolve_entries
from harness.solutions.rules import check_entry


def problems(tmp_path, head, others):
    entry = make_entry(tmp_path, {"kernel.py": f"{head}\n{KERNEL}", **others})
    return list(check_entry(pack_config(entry / "config.toml", subfolders=False), None))


@pytest.mark.parametrize(
    ("head", "others", "code"),
    [
        ("import flashinfer.gdn", {}, "forbidden-library"),
        ("def f():\n try:\n  from fla.ops import x\n except ImportError: pass", {}, "forbidden-library"),
        ("import importlib; importlib.import_module('deep_gemm')", {}, "forbidden-library"),
        ("", {"k.cu": "#include <flashinfer/gemm.cuh>"}, "forbidden-library"),
        ("from urllib import request", {}, "network"),
        ("", {"fast.cubin": b"\x7fELF"}, "prebuilt-binary"),
        ("", {"lib/fast.so.1": b"\x7fELF"}, "prebuilt-binary"),
        ("CODE = 'f0VMRgIBATMHAAAAAAAAAAIAvgB4'", {}, "prebuilt-binary"),
        ("", {"k.h": "char c[] = {0x7F, 0x45,\n 0x4C, 0x46};"}, "prebuilt-binary"),
        ("import helper", {"helper.py": "x = 1"}, "broken-import"),
        ("from lib.util import x", {"lib/util.py": "x = 1"}, "broken-import"),
        ("from .lib import util", {"lib/util.py": "x = 1"}, "broken-import"),
        ("def later():\n from . import missing", {}, "broken-import"),
        ("from . import empty", {"empty.py": ""}, "broken-import"),
        ("from .. import common", {}, "broken-import"),
        ("from solution.python import helper", {"helper.py": "x = 1"}, "broken-import"),
        ("import gdn_kernels", {}, "broken-import"),
        ("", {"k.cu": '#include "tile.inl"', "tile.inl": "//"}, "broken-import"),
        ("", {"unused.py": "def ("}, "syntax"),
        ("return", {}, "syntax"),
        ("x = 1\nfrom __future__ import annotations", {}, "syntax"),
        ("# coding: utf-9", {}, "syntax"),
        ("", {"kernel.py": "def rnu(x): return x"}, "signature"),
    ],
)
def test_breaches_are_found(tmp_path, head, others, code):
    assert [(problem.code, problem.fatal) for problem in problems(tmp_path, head, others)] == [(code, True)]


@pytest.mark.parametrize(
    ("head", "others"),
    [
        ("# import flashinfer\n'as flashinfer does'\nimport flashinfer_bench, urllib.parse, torch", {}),
        (
            "from . import helper, VERSION\nfrom .helper import x",
            {"helper.py": "x = 1", "__init__.py": "VERSION = 1"},
        ),
        ("", {"kernel.py": "def make():\n global run\n run = print\nmake()"}),
        ("", {"kernel.py": "from .k import *", "k.py": KERNEL}),
        ("import math, triton", {"math.py": "x = 1", "triton.py": "x = 1"}),
        ("", {"k.cu": '#include <cutlass/gemm.h>\n#include <cublas_v2.h>\n#include "k.cuh"', "k.cuh": "//"}),
        ("import tempfile; tempfile.mktemp('.cubin')", {"README.md": "import flashinfer"}),
    ],
)
def test_honest_entries_are_left_alone(tmp_path, head, others):
    assert problems(tmp_path, head, others) == []


def test_an_import_with_a_fallback_only_warns(tmp_path):
    head = "try:\n from . import helper\nexcept ImportError:\n import helper"
    assert [problem.fatal for problem in problems(tmp_path, head, {"helper.py": "x = 1"})] == [False]


def test_a_module_outside_the_source_folder_is_named_with_file_and_line(tmp_path):
    write(tmp_path, {"common.py": "x = 1"})
    (problem,) = problems(tmp_path, "import os\nimport common", {})
    assert str(problem).startswith(f"{tmp_path}/solution/python/kernel.py:2: the import of common breaks")


def test_our_entries_keep_the_rules_and_the_peers_wrappers_do_not():
    dataset = open_dataset("bundled")
    for argument, expected in [("bundled", set()), ("bundled:flashinfer", {"forbidden-library"})]:
        for entry in resolve_entries([argument], dataset):
            assert {
                p.code for p in check_entry(entry, dataset.definitions[entry.solution.definition])
            } == expected


@pytest.mark.parametrize(
    ("decorator", "codes"),
    [
        ("torch.no_grad()", ["signature"]),
        ("torch.inference_mode", ["signature"]),
        ("torch.amp.autocast('cuda')\n@torch.compile(dynamic=True)", ["signature"]),
        ("torch.no_grad()\n@with_scale(2)", []),
        ("compile_with_scale", []),
    ],
)
def test_a_signature_is_checked_through_decorators_that_keep_it(tmp_path, data, decorator, codes):
    entry = make_entry(tmp_path / "e", {"kernel.py": f"@{decorator}\ndef run(x, scale, bias): return x\n"})
    found = check_entry(pack_config(entry / "config.toml"), open_dataset(str(data)).definition("double"))
    assert [problem.code for problem in found] == codes
