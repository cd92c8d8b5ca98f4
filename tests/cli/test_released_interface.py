"""Programs written against a release keep working. The fixture is `released.interface` of ab9ecd8."""

import json
from pathlib import Path

import dataset_samples
import released
from harness.cli.main import cli


def test_every_released_flag_status_and_key_is_still_there(tmp_path):
    then = json.loads((Path(__file__).parent / "interface_ab9ecd8.json").read_text())
    now = released.interface(cli, dataset_samples, tmp_path)
    assert now["statuses"] == then["statuses"]
    for part in ("parameters", "keys"):
        lost = {
            (name, item) for name, items in then[part].items() for item in set(items) - set(now[part][name])
        }
        assert lost == set()
