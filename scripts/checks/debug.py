"""Run `debug` on every planted bug, from start to finish, and count the patterns that it names.

python -m scripts.checks.debug [--device DEVICE] [WORD...]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

import planted_bugs
import toys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Only the bugs whose names hold one of these.")
    parser.add_argument("--device")
    arguments, tally = parser.parse_args(), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch, harness.Bench(device=arguments.device) as bench:
        for number, (name, bug) in enumerate((planted_bugs.BUGS | planted_bugs.SHAPELESS).items()):
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            definition, axes = planted_bugs.definition_of(bug.kernel)
            folder = Path(scratch, str(number))
            source = harness.Source(bug.source, definition=definition.name)
            dataset = toys.write_dataset(folder, definition)
            found = bench.debug(source, dataset=dataset, axes=axes, out=folder / "out").to_dict()
            codes = {pattern["code"] for pattern in found["patterns"]}
            outcome = "wrong" if codes - bug.patterns or not found["workload"] else "missed"
            if outcome == "missed" and codes == bug.patterns:
                outcome = "named" if codes else "rightly unnamed"
            tally[outcome] += 1
            print(f"{outcome:15} {name}; smallest {found['smallest_axes']}", flush=True)
            for pattern in found["patterns"]:
                print(f"{'':15} [{pattern['code']}] {pattern['output']}: {pattern['message']}")
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return 1 if tally["wrong"] or tally["missed"] > 2 else 0


if __name__ == "__main__":
    sys.exit(main())
