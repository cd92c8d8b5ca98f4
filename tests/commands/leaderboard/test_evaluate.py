import json

from entry_samples import harness, leaderboard, make_dataset, make_entry, make_solution, write


def test_evaluate_runs_only_what_lacks_a_current_result(tmp_path):
    data = make_dataset(tmp_path / "data", sizes=(2,))
    base = make_solution("base", author="flashinfer")
    write(data, {"solutions/baseline/scale/double/base.json": base.model_dump_json()})
    entry = make_entry(tmp_path / "entry")
    assert [row["solution"] for row in leaderboard(data, entry)["unmeasured"]] == ["base", "mine"]

    def evaluate(*arguments):
        done = harness("leaderboard", *arguments, "--dataset", data, "--evaluate", "--json")
        (board,) = json.loads(done.stdout)["boards"]
        assert (done.exit_code, board["denominator"]["kind"]) == (0, "contest-baseline")
        told = [line for line in done.stderr.splitlines() if "the contest has" not in line]  # another Triton
        return "\n".join(told), {row["solution"]: row["status"] for row in board["rows"]}

    assert evaluate() == ("Evaluated: 1 pass.", {"base": "complete"})
    assert evaluate() == ("Every result is current.", {"base": "complete"})
    make_dataset(data, sizes=(2, 4))
    assert evaluate(entry) == ("Evaluated: 4 pass.", {"base": "complete", "mine": "complete"})
    assert evaluate(entry)[0] == "Every result is current."
