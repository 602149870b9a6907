from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n_figures"),
    [
        ("rollback_decision", 1),
        ("inspecting_a_fit", 3),
        ("tree_to_forest_to_bart", 7),
        ("pymc_models", 2),
    ],
)
def test_notebook_has_no_stored_outputs_and_renders_figures(name, n_figures, tmp_path):
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == n_figures
