"""Run the notebooks and store their outputs, so that they can be read without running: `make notebooks`."""

import base64
import io
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def executed(path, folder, kernel=None):
    """On the virtual clock, so that a busy machine gives the same figures."""
    notebook = nbformat.read(path, 4)
    afresh = f"%reset -f\n%cd -q {ROOT}\n%load_ext tests.support.kernel\n%cd -q {folder}"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(afresh))
    client = nbclient.NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
    client.execute(cwd=ROOT)
    if kernel:
        client.kc.stop_channels()
    del notebook.cells[0]
    return notebook


def with_fewer_colours(png):
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(64, Image.Quantize.FASTOCTREE).save(stream := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(stream.getvalue()).decode()


def refresh(path):
    with tempfile.TemporaryDirectory() as folder:
        notebook = executed(path, folder)
    notebook.metadata.language_info = {"name": "python"}
    for count, cell in enumerate((x for x in notebook.cells if x.cell_type == "code"), 1):
        cell.execution_count = count
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = count
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = with_fewer_colours(output.data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for each in NOTEBOOKS:
        refresh(each)
        print(f"Wrote {each.relative_to(ROOT)}.")
