"""Records the installed Triton's public names as the contest's. Run it when the contest changes version."""

from pathlib import Path

from harness.languages.triton import triton_api

if __name__ == "__main__":
    Path(triton_api.__file__).with_suffix(".txt").write_text(triton_api.listing())
