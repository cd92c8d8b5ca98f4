"""Every import path, name and parameter that the manual has shown keeps working."""

import inspect
import json
import pickle
import subprocess
import sys
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import gdn_kernels
from harness_kernels import gdn

# By module and name: each parameter, with its default.
RECORDED = json.loads(Path(__file__).with_name("interface_8354903.json").read_text(encoding="utf-8"))


def parameters(function):
    return [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]


def packages_of(path):
    """What is under `gdn_kernels` is under `harness_kernels.gdn` too."""
    return {path, path.replace("gdn_kernels", "harness_kernels.gdn", 1)}


@pytest.mark.parametrize("path", RECORDED)
def test_a_module_has_its_names_and_they_their_parameters(path):
    for package in packages_of(path):
        module = import_module(package)
        assert find_spec(package).name == package
        assert sorted(module.__all__) == sorted(name for name in RECORDED[path] if "." not in name)
        for name, recorded in RECORDED[path].items():
            assert " ".join(parameters(reduce(getattr, name.split("."), module))) == recorded, name


def test_both_packages_give_the_same_objects():
    for path in filter(lambda path: path.startswith("gdn_kernels"), RECORDED):
        one, other = map(import_module, packages_of(path))
        assert all(getattr(one, name) is getattr(other, name) for name in one.__all__)
    assert gdn_kernels.gdn_kernels.gdn_decode_bf16_state.gated_delta_rule is gdn.gdn_kernels.gated_delta_rule


def test_the_deepest_path_may_be_the_first_import():
    program = (
        "from gdn_kernels.gdn_kernels.gdn_decode_bf16_state import gated_delta_rule as f; print(f.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "gated_delta_rule\n"


def test_a_pickle_finds_the_layer_and_its_cache():
    for name in ("GatedDeltaNet", "LayerCache"):
        assert pickle.loads(f"charness_kernels.gdn.layer\n{name}\n.".encode()) is getattr(gdn, name)
