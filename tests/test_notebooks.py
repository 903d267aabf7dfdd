"""The notebooks run, their own assertions hold, and what they have saved is fit to be read."""

import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize("name", sorted(x.name for x in FOLDER.glob("*.ipynb")))


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def plots(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell["outputs"]]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@each_notebook
def test_a_notebook_is_saved_from_one_clean_run_with_its_plots(name):
    text = (FOLDER / name).read_text("utf-8")
    cells = code_cells(notebook := json.loads(text))
    assert cells[0]["source"][0].startswith('MODEL = "nano"')
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert plots(notebook) >= 2
    assert not re.search('"output_type": "error"|"name": "stderr"|site-packages', text)


@pytest.mark.notebooks
@each_notebook
def test_a_notebook_runs(name, tmp_path):
    nbclient = pytest.importorskip("nbclient", reason="needs the extra `notebooks`")
    import nbformat

    notebook = nbformat.read(FOLDER / name, as_version=4)
    saved = plots(notebook)
    if "STEPS = 50" in (settings := code_cells(notebook)[0]).source:  # it trains
        settings.source = settings.source.replace("STEPS = 50", "STEPS = 6")
    nbclient.execute(notebook, cwd=tmp_path)
    assert plots(notebook) == saved
