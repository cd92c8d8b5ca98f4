"""Write the bundled dataset, or a full-size suite of the same operators.

python -m scripts.dataset.make_dataset                 # definitions/, workloads/ and blob/ of this checkout
python -m scripts.dataset.make_dataset --full FOLDER   # sizes worth timing on a GPU, about 190 MB
"""

import argparse
import json
import uuid
from pathlib import Path
from types import ModuleType

import numpy as np
from safetensors.torch import save_file

from scripts.dataset import (
    dsa_definitions,
    dsa_workloads,
    gdn_definitions,
    gdn_workloads,
    moe_definitions,
    moe_workloads,
)
from scripts.dataset.definition_parts import Json

CHECKOUT = Path(__file__).resolve().parents[2]

FAMILIES = (
    (gdn_definitions, gdn_workloads),
    (dsa_definitions, dsa_workloads),
    (moe_definitions, moe_workloads),
)


def write_workload(root: Path, definition: Json, family: ModuleType, case: object, seed: int) -> Json:
    """Write the case's tensor file and return its line of the workload file."""
    name = definition["name"]
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{seed} {case}")
    axes, tensors = family.draw(case, np.random.default_rng(identity.int))
    path = f"./blob/workloads/{definition['op_type']}/{name}/{name}_{identity}.safetensors"
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, root / path)
    inputs: Json = {
        key: {"type": "safetensors", "path": path, "tensor_key": key}
        if key in tensors
        else {"type": "random"}
        for key in definition["inputs"]
    }
    inputs |= {key: {"type": "scalar", "value": x} for key, x in family.SCALARS.items() if key in inputs}
    workload = {"uuid": str(identity), "axes": axes, "inputs": inputs}
    return {"definition": name, "workload": workload, "solution": None, "evaluation": None}


def write_dataset(root: Path, full: bool, seed: int) -> int:
    """Returns the number of workloads."""
    count = 0
    for operators, family in FAMILIES:
        cases = family.full_suite(seed) if full else family.BUNDLED
        count += len(cases)
        for definition in operators.definitions():
            name, op_type = definition["name"], definition["op_type"]
            lines = [write_workload(root, definition, family, c, seed) for c in cases if c.definition == name]
            if not lines:
                continue
            files = {
                root / f"definitions/{op_type}/{name}.json": json.dumps(definition, indent=2) + "\n",
                root / f"workloads/{op_type}/{name}.jsonl": "".join(json.dumps(x) + "\n" for x in lines),
            }
            for path, text in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a new or empty folder (default: this checkout)")
    parser.add_argument("--full", action="store_true", help="write the full-size suite")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.full and args.folder is None:
        parser.error("--full needs a folder: the suite is too big for the checkout")
    if args.folder and args.folder.exists() and (args.folder.is_file() or any(args.folder.iterdir())):
        parser.error(f"{args.folder} is not an empty folder; name a new one, so that nothing is overwritten")
    root = args.folder or CHECKOUT
    try:
        count = write_dataset(root, args.full, args.seed)
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    print(f"wrote {count} workloads to {root}")


if __name__ == "__main__":
    main()
