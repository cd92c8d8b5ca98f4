import json
import os

import pytest
import torch
from click.testing import CliRunner

import toys
from harness.engine.referee import cache
from harness.engine.referee.reference import Reference
from harness.families.tensors import Case, family_of
from harness.files import caches
from harness.files.caches import reference_folder
from harness.frontends.cli.main import cli
from harness.schema.result import Environment

X = torch.arange(128.0).view(2, 64)


@pytest.fixture
def run(tmp_path):
    """Runs a slow reference that counts its calls. Gives (output, whether it really ran)."""
    counter = tmp_path / "calls"
    counter.touch()

    def ran(x=X, result="x * 2", hardware="here", **changes):
        source = f"""
            import time, torch
            def run(x):
                time.sleep(0.05)
                with open({str(counter)!r}, "a") as file:
                    file.write(".")
                return {result}
        """
        job = toys.job(toys.doubling(source), toys.workload(n=2)).model_copy(update=changes)
        before = counter.stat().st_size
        reference = Reference(
            job, family_of(job.definition, job.settings), Environment(hardware=hardware), lambda _: None
        )
        return reference.case({"x": x}).expected[0], counter.stat().st_size > before

    return ran


def test_only_the_same_maths_on_the_same_bytes_and_hardware_is_reused(run):
    assert run()[1]
    output, ran = run(result="x * 2  # a comment")
    assert not ran and torch.equal(output, X * 2)
    assert run(result="x * 3")[1] and run(x=X + 1)[1] and run(hardware="there")[1] and run(use_cache=False)[1]


@pytest.mark.parametrize(
    ("megabytes", "seconds", "pays"),
    [(1, 0.001, False), (1, 0.005, True), (400, 0.05, False), (400, 1, True)],
)
def test_a_reference_is_cached_if_it_is_slower_than_reading_its_outputs(megabytes, seconds, pays):
    assert cache.pays(Case({}, [torch.empty(megabytes * 250_000, device="meta")]), seconds) is pays


def test_many_small_entries_keep_to_the_cap_without_a_listing_each(monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_GB", "0.0001")
    listings, listed = [], caches._files
    monkeypatch.setattr(caches, "_files", lambda folder: listings.append(folder) or listed(folder))
    for index in range(1050):
        assert caches.make_room(100)
        (reference_folder() / str(index)).write_bytes(bytes(100))
        if index == 899:
            assert len(listings) == 90
    assert caches.usage("references").bytes == 100_000


def test_a_random_reference_is_never_cached(run):
    assert run(result="torch.rand_like(x)")[1] and run(result="torch.rand_like(x)")[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:-1] + b"\x7f",
        lambda b: b.replace(b"output 0", b"output 7"),
    ],
    ids=["cut", "empty", "flipped", "renamed"],
)
def test_a_damaged_entry_is_not_used_and_is_replaced(run, damage):
    run()
    (entry,) = reference_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    output, ran = run()
    assert ran and torch.equal(output, X * 2)
    assert not run()[1]


def test_an_entry_under_another_key_is_not_used(run):
    run()
    (first,) = reference_folder().iterdir()
    run(x=X + 1)
    (second,) = set(reference_folder().iterdir()) - {first}
    os.replace(second, first)
    assert torch.equal(run()[0], X * 2)


def test_a_full_disk_costs_only_speed(run, monkeypatch):
    def half_written(_tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "save_file", half_written)
    assert torch.equal(run()[0], X * 2) and list(reference_folder().iterdir()) == []


def test_the_least_recently_used_go_first_and_the_commands_agree(run, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE_GB", "1.6e-6")  # two entries
    assert [run(x=X + i)[1] for i in (0, 1, 0, 2, 0, 1)] == [True, True, False, True, False, True]

    def shown():
        return json.loads(CliRunner().invoke(cli, ["cache", "show", "--json"]).stdout)["references"]["files"]

    assert shown() == 2
    assert CliRunner().invoke(cli, ["cache", "clear"]).exit_code == 0
    assert shown() == 0


def test_the_fingerprint_sees_every_kind_of_change():
    big = torch.randn(600_001, generator=torch.Generator().manual_seed(0)).half()
    signs, last = big.clone(), big.clone()
    signs[[3, 7]] *= -1
    last[-1] += 1
    tensors = [
        big,
        signs,
        last,
        big.roll(1 << 19),
        big[None],
        big.view(torch.int16),
        big[:0],
        torch.zeros(1),
        torch.zeros(2),
        0,
        0.0,
        None,
    ]
    assert len({cache.fingerprint({"x": x}) for x in tensors}) == len(tensors)
    assert cache.fingerprint({"x": big}) == cache.fingerprint({"x": big.clone()})
