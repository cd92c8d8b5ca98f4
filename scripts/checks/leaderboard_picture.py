"""Draw the README's picture from stored results: the ranking and chart of one definition's page.

python -m scripts.checks.leaderboard_picture DEFINITION [--dataset D]     # needs chromium on PATH
"""

import argparse
import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import harness

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "leaderboard.png"
_ONLY_THE_RANKING = ".board h3, .board .failure { display: none }"


def screenshot(page_file: Path, browser_path: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(page_file.as_uri())
        return page.locator("#board-1").screenshot(style=_ONLY_THE_RANKING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("definition")
    parser.add_argument("--dataset")
    args = parser.parse_args()
    if not (browser_path := shutil.which("chromium")):
        parser.error("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder, harness.Bench(args.dataset) as bench:
        page_file = Path(folder, "board.html")
        try:
            boards = bench.leaderboard(definition=args.definition, html=page_file, top=5).to_dict()["boards"]
        except harness.InputError as error:
            parser.error(str(error))
        if not boards:
            parser.error(f"there are no results for {args.definition}; run `harness evaluate` first")
        picture = Image.open(io.BytesIO(screenshot(page_file, browser_path)))
    picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)
    print(f"wrote {PICTURE}, of results on {boards[0]['hardware']}; see that the README's caption agrees")


if __name__ == "__main__":
    main()
