"""The example notebook runs, with a tiny model in place of SmolLM2."""

import nbformat
from nbclient import NotebookClient
from support import MODEL, ROOT

NOTEBOOK = ROOT / "examples/quickstart.ipynb"


def test_the_notebook_runs_and_displays_its_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("QUICKSTART_MODEL", str(MODEL))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)

    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    # Training, calibrating and scoring each have a report.
    assert sum(page.startswith("<iframe") for page in pages) == 3
    assert "refund:true" in pages[-1]
