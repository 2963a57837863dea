"""The example notebook, run by a real kernel, and its outputs in a real browser."""

import nbclient
import nbformat
import pytest

from support import browsers, cli

sync_api = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def outputs(hook_built):
    """What each cell displays, by its last line."""
    examples = cli.ROOT / "examples"
    notebook = nbformat.read(examples / "notebook.ipynb", nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": examples}}
    ).execute()
    return {
        cell.source.splitlines()[-1]: output.data
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.output_type == "execute_result"
    }


def test_each_result_displays_as_what_it_is(outputs):
    [frame] = (line for line in outputs if line.startswith("steady"))
    answers = {
        "slow": "2 ranks (2 exited)",
        "slow.report()": "Straggler: rank 1 ",
        frame: "waiting_s",
        "slow.page()": "Straggler: rank 1 ",
        "slow.diff(fixed)": "Gone in B: Straggler",
        "fixed.check()": "No hang",
    }
    for line, answer in answers.items():
        assert answer in outputs[line]["text/plain"] and answer in outputs[line]["text/html"]
        assert len(outputs[line]["text/plain"]) < 3000


def test_the_page_works_inline_and_leaves_the_notebook_alone(outputs, tmp_path):
    path, errors = tmp_path / "notebook.html", []
    path.write_text("".join(each["text/html"] for each in outputs.values()))
    with sync_api.sync_playwright() as playwright:
        if not (browser := browsers.launch(playwright, "chromium")):
            pytest.skip("chromium is not installed")
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        frame = page.frame_locator("iframe")
        frame.locator("body[data-ready]").wait_for()
        frame.get_by_text("Show it in a step").first.click()
        frame.locator("canvas").first.wait_for()
        assert (errors, page.locator("canvas").count(), page.url) == ([], 0, path.as_uri())
