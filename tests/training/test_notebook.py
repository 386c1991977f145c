"""What a real kernel shows of training and evaluation."""

from xml.etree import ElementTree

import nbformat
from nbclient import NotebookClient

from tunewright import Run

from support import tiny

CELLS = [
    """
import tunewright

def stop(event):
    if event.get("step") == 3:
        raise tunewright.StopTraining

rows = [{"prompt": f"revenue in {year}", "completion": "rose"} for year in range(8)]
run = tunewright.train(tunewright.Spec.load("spec.yaml"), "run", data=rows, validation=0.25, on_event=stop)
""",
    "run = tunewright.train(run.spec, 'run', resume=True)",
    "results = tunewright.evaluate(run, rows[:3], max_new_tokens=4)",
]


def test_progress_and_curves_show_in_a_notebook(checkpoint, tmp_path):
    spec = tiny.spec_for(checkpoint("dense"), "", "train.max_steps=6", "train.validate_every=2")
    (tmp_path / "spec.yaml").write_text(spec.to_yaml())
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = ([output.data for output in cell.outputs if "data" in output] for cell in notebook.cells)
    (stopped,), (finished,), (scored,) = shown  # each is updated in place

    losses = [event["loss"] for event in Run(tmp_path / "run").events("step")]
    assert stopped["text/plain"] == f"Step 3 of 6, loss {losses[2]:.4f}. Stopped. Pass resume=True to continue."
    assert finished["text/plain"].startswith(f"Step 6 of 6, loss {losses[5]:.4f}. Finished. Tuning helped")
    assert scored["text/plain"] == "Answered 6 of 6"

    page = ElementTree.fromstring(f"<body>{finished['text/html']}</body>")
    assert page.find("div/progress").attrib == {"value": "6", "max": "6"}
    training, validation = (line.get("points").split()[1:] for line in page.iter("polyline"))
    heights = [-float(point.split(",")[1]) for point in training]
    assert len(validation) == 4 and sorted(range(6), key=heights.__getitem__) == sorted(
        range(6), key=losses.__getitem__
    )
