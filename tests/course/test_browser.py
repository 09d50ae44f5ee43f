"""The widgets and saved pages, in real JupyterLab and Chromium."""

import ast
import json
import os
import re
import secrets
import shutil
import subprocess
import sys

import pytest

from dlviz import animate, simulate
from dlviz.report.report import Report
from dlviz.timeline.record import headline
from tests.helpers import PATIENCE, ROOT, environment, wait_until
from tests.report.runs import MARKUP, ranks, with_markup

pytestmark = pytest.mark.xdist_group("browser")
FLAGS = "gpu quic background-networking component-update sync dev-shm-usage"
LEFT, RIGHT, TITLE, ROW = 92, 10, 26, 20  # as in player.js


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not os.environ.get("CI"):
        pytest.importorskip("playwright")
        if not program:
            pytest.skip("needs Chromium on the PATH")
    assert program, "CI must install Chromium"
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    names = "JUPYTER_DATA JUPYTER_RUNTIME JUPYTER_CONFIG JUPYTERLAB_SETTINGS JUPYTERLAB_WORKSPACES"
    private = {f"{name}_DIR": str(folder / "private") for name in names.split()}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    settings = folder / "private" / "@jupyterlab"
    for plugin, values in {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
        "apputils-extension/themes": {"adaptive-theme": True},
    }.items():
        (settings / plugin).parent.mkdir(parents=True, exist_ok=True)
        (settings / f"{plugin}.jupyterlab-settings").write_text(json.dumps(values))
    env = environment(JUPYTER_TOKEN=token, **private)
    with subprocess.Popen(command, cwd=folder / "notebooks", env=env) as process:
        try:
            wait_until(
                lambda: any(p.stat().st_size for p in settings.parent.glob("jpserver-*.json"))
            )
            url = json.loads(next(settings.parent.glob("jpserver-*.json")).read_text())["url"]
            yield folder / "notebooks", f"{url}lab/tree/{{}}?reset&token={token}"
        finally:
            process.terminate()


@pytest.fixture
def lab(browser, server):
    from playwright.sync_api import expect

    page, errors = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", lambda error: errors.append(error.stack))

    def run(name, until):
        """Open a notebook, and run it as far as the first cell that holds the text `until`."""
        page.goto(server[1].format(name))
        context = "window.jupyterapp?.shell.currentWidget?.sessionContext"
        page.wait_for_function(f"{context}?.kernelDisplayStatus === 'idle'")
        page.evaluate(
            """until => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const has = (cell) => cell.model.sharedModel.source.includes(until);
                notebook.activeCellIndex = notebook.widgets.findIndex(has) + 1;
                return jupyterapp.commands.execute("notebook:run-all-above");
            }""",
            until,
        )
        return page, expect

    yield run
    page.evaluate("jupyterapp.serviceManager.kernels.shutdownAll()")
    page.close()
    assert not [error for error in errors if "blob:" in error]  # anywidget loads ours from one


def pixels(canvas):
    return canvas.evaluate("canvas => canvas.toDataURL()")


def slide(slider, key):
    slider.locator(".noUi-handle").press(key)


def control(page, name):
    return page.locator(".widget-inline-hbox").filter(has=page.get_by_text(name, exact=True))


def ask_kernel(page, expression):
    reply = page.evaluate(
        """async (it) => {
            const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
            const reply = await kernel.requestExecute({ code: "", user_expressions: { it } }).done;
            return reply.content.user_expressions.it.data["text/plain"];
        }""",
        expression,
    )
    return ast.literal_eval(reply)


def test_the_lesson_plays_and_hover_names_the_right_sample(lab):
    page, expect = lab("03_slow_samples.ipynb", until="stock = profile")
    player = page.locator(".dlviz")
    canvas, play, scrub = (player.locator(n) for n in ("canvas", ".dlviz-play", ".dlviz-scrub"))
    canvas.scroll_into_view_if_needed()
    expect(play).to_have_text("Pause")  # it plays by itself, once
    scrub.press("Home")
    expect(play).to_have_text("Play")
    empty = pixels(canvas)
    player.locator(".dlviz-speed").select_option("1")
    play.click()
    expect(scrub).to_have_value("1")
    assert (full := pixels(canvas)) != empty

    facts = "stock.to_frame()[['index', 'worker', 'start', 'seconds']].to_numpy().tolist()"
    loads, duration = ask_kernel(page, f"{facts}, stock.duration")
    width = canvas.bounding_box()["width"] - LEFT - RIGHT
    for index, worker, start, seconds in [load for load in loads if load[0] in (0, 500, 990)]:
        x = LEFT + (start + seconds / 2) / duration * width
        canvas.hover(position={"x": x, "y": TITLE + ROW * (worker + 0.5)})
        expect(player.locator(".dlviz-tip")).to_have_text(re.compile(rf"^index {index:.0f}\s+slow"))

    player.locator(".dlviz-zoom").press("End")
    assert pixels(canvas) != full


CELL = f"""
import time
from dlviz import *
class Staged:
    def __getitem__(self, key):
        with stage({MARKUP!r}, path={MARKUP!r}):
            return time.sleep(0.5) or 0
timeline = profile(UnorderedLoader(Staged(), sampler=[{MARKUP!r}]))
display(animate({{{MARKUP!r}: timeline}}), explore([0.5, *[0.01] * 49] * 8))
"""


def test_controls_move_the_chart_in_both_themes_and_labels_stay_text(lab, server):
    import nbformat

    cells = [nbformat.v4.new_code_cell(source) for source in (CELL, "")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), server[0] / "mine.ipynb")
    page, expect = lab("mine.ipynb", until="explore")
    labelled, explored = page.locator(".dlviz").first, page.locator(".dlviz canvas").nth(1)
    scrub = labelled.locator(".dlviz-scrub")
    scrub.press("Home")
    for key in "ArrowUp", "ArrowRight":  # JupyterLab has shortcuts for the arrows
        before = scrub.input_value()
        scrub.press(key)
        expect(scrub).not_to_have_value(before)
    scrub.press("End")
    labelled.locator("canvas").hover(position={"x": 500, "y": TITLE + ROW / 2})
    expect(labelled.locator(".dlviz-tip")).to_contain_text(f"path = {MARKUP}")
    assert page.locator(".dlviz img").count() == 0

    def ink():
        """Return how light the text at the chart's left is."""
        script = "canvas => [...canvas.getContext('2d').getImageData(0, 0, 80, 60).data]"
        data = explored.evaluate(script)
        return max(red for red, alpha in zip(data[::4], data[3::4], strict=True) if alpha > 100)

    for theme, workers, loader in ("light", 5, "UnorderedLoader"), ("dark", 6, "DataLoader"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_attribute(
            "data-jp-theme-name", re.compile(theme, re.I)
        )
        slide(control(page, "workers"), "ArrowRight")
        control(page, "loader").locator("select").select_option(loader)
        settings = {"num_workers": workers, "batch_size": 4}
        kind = "torch" if loader == "DataLoader" else "dlviz"
        right = headline(simulate([0.5, *[0.01] * 49] * 8, loader=kind, **settings))
        expect(explored).to_have_attribute("aria-label", f"{loader} (simulated) {right}")
        expect(page.get_by_text("Simulated, 400 samples")).to_contain_text(right)
        wait_until(lambda theme=theme: (ink() > 128) == (theme == "dark"))


def test_a_report_in_a_notebook_plays_with_no_kernel(lab, server):
    import nbformat
    from nbformat.sign import NotebookNotary

    html = Report({"": with_markup()})._repr_html_()
    output = nbformat.v4.new_output("display_data", {"text/html": html})
    cell = nbformat.v4.new_code_cell("# saved", outputs=[output])
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[cell], metadata=kernel)
    nbformat.write(notebook, server[0] / "saved.ipynb")
    NotebookNotary(data_dir=str(server[0].parent / "private")).sign(notebook)  # trusts it
    page, expect = lab("saved.ipynb", until="in no cell, so none is run")
    page.locator(".dlviz-scrub").press("End")
    page.locator(".dlviz canvas").hover(position={"x": 300, "y": TITLE + ROW / 2})
    expect(page.locator(".dlviz-tip")).to_contain_text(f"path = {MARKUP}")


@pytest.fixture
def offline(browser):
    """Open a file with no network. It must ask for nothing else, and raise no error."""
    page, events = browser.new_page(offline=True, reduced_motion="reduce"), []
    page.set_default_timeout(1000 * PATIENCE)
    for name in "pageerror", "console", "dialog":
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda it: it.is_navigation_request() or events.append(it))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert events == []


@pytest.mark.parametrize("make", [Report, animate])
def test_a_saved_page_plays_and_hovers_offline(offline, make, tmp_path):
    from playwright.sync_api import expect

    make({MARKUP: with_markup()}).save(tmp_path / "run.html")
    page = offline(tmp_path / "run.html")
    canvas, scrub = page.locator("canvas"), page.locator(".dlviz-scrub")
    full = pixels(canvas)
    scrub.press("Home")
    assert pixels(canvas) != full
    page.locator(".dlviz-speed").select_option(index=page.locator("option").count() - 1)
    page.get_by_role("button", name="Play").click()
    expect(scrub).to_have_value("1")
    assert pixels(canvas) == full
    canvas.hover(position={"x": 300, "y": TITLE + ROW / 2})
    expect(page.locator(".dlviz-tip")).to_contain_text(f"path = {MARKUP}")
    expect(page.locator("body")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    page.emulate_media(color_scheme="dark")
    wait_until(lambda: pixels(canvas) != full)  # the labels turn light


def test_headlines_wrap_on_a_narrow_screen(offline, tmp_path):
    Report(ranks(2, "Photos" * 30)).save(tmp_path / "report.html")
    page = offline(tmp_path / "report.html")
    for width, lines in (720, 1), (320, 2):
        page.set_viewport_size({"width": width, "height": 800})
        height = 2 * (TITLE + 16 * (lines - 1) + 3 * ROW) + 24
        wait_until(lambda height=height: page.locator("canvas").bounding_box()["height"] == height)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_sampler_sliders(lab):
    page, expect = lab("01_subset_across_gpus.ipynb", until="live(shards")
    counts = page.locator(".widget-html pre")
    expect(counts).to_contain_text("2 duplicates, 0 gaps; per rank 3, 3, 3, 3")
    slide(control(page, "ranks"), "ArrowLeft")
    control(page, "remainder").locator("select").select_option("drop_last=True")
    expect(counts).to_contain_text("0 duplicates, 1 gap; per rank 3, 3, 3")


def test_the_widget_that_asks_the_real_dataloader(lab):
    page, expect = lab("02_batch_of_indices.ipynb", until="live(experiment")
    answer = page.locator(".widget-html pre")
    expect(answer).to_contain_text("table[4], table[0], table[2]")
    control(page, "passed_as").locator("select").select_option("sampler")
    expect(answer).to_contain_text("shape: (1, 3, 2)")
    control(page, "batch_size").locator("select").select_option("None")
    expect(answer).to_contain_text("calls: table[[4, 0, 2]] shape: (3, 2)")
