from pathlib import Path

import pytest


def test_the_example_notebook_runs_and_shows_tables(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # a user's notebook does not set it
    notebook = nbformat.read(Path(__file__).parent.parent / "examples" / "notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    first, second, last = (output.data for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "<td>fail</td>" in first["text/html"] and "<td>pass</td>" in second["text/html"]
    assert last["text/plain"] == "(False, True)"
