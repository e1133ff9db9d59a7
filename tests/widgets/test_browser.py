"""The widgets in real JupyterLab, as a user works them."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.widgets.lab import CHROMIUM, NO_BROWSER, jupyterlab
from tests.widgets.screenshots import fit

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
OVERFLOWING = """explorer =>
    [...explorer.querySelectorAll(".jupyter-button, .widget-label, .af-scroll, .af-code, td > *")]
    .filter(part => part.scrollWidth > part.clientWidth + 1).map(part => part.textContent)"""
READABLE = """() => {
    const starts = [...document.querySelectorAll(".af-graph .xtick text")].map(tick => tick.getBoundingClientRect().x);
    const apart = starts.length > 5 && starts.slice(1).every((x, at) => x - starts[at] >= 11);
    return apart && document.querySelector(".af-graph svg").clientWidth < 440;
}"""
"""In a narrow window, no token's label lies on the next."""

STALL = """() => {
    const load = URL.createObjectURL;
    window.resume = () => { URL.createObjectURL = load };
    URL.createObjectURL = (script) => {
        for (const end = Date.now() + 2200; Date.now() < end; );
        return load(script);
    };
}"""
"""Each widget's script takes longer to load than anywidget waits."""

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def lab():
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip(NO_BROWSER)
    with jupyterlab() as lab:
        yield lab


def test_the_recorded_explorer_fits_one_screen_and_works_by_keyboard(lab):
    lab.open(["import agentfault as af\naf.explore()"])
    lab.run(0)
    page, keys = lab.page, lab.page.keyboard
    for theme in ("Dark", "Light"):
        lab.set_theme(theme)
        fit(lab)
        assert page.locator(".af").evaluate(OVERFLOWING) == []
        for part in (".af-map", ".af-word", ".af-graph", ".af-agent", ".af-verdict", ".af-code", ".af-status"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99, timeout=10_000)

    page.get_by_role("button", name=re.compile("^layer 1, self_attn.q_proj")).focus()
    keys.press("ArrowLeft")
    keys.press("Enter")
    expect(page.locator(".af-code")).to_contain_text("layers.0.self_attn.q_proj")
    page.get_by_role("button", name=re.compile("^bit 15,")).focus()
    keys.press("Space")
    expect(page.locator(".af-code")).to_contain_text("bits=(15,)")
    expect(page.locator("[data-outcome]")).to_be_visible()
    page.get_by_role("button", name="Sweep bits").focus()
    keys.press("Enter")
    expect(page.locator(".af-chips").first).to_be_in_viewport(ratio=0.99, timeout=30_000)
    page.locator(".af-chips button:visible").last.focus()
    keys.press("Tab")
    expect(page.get_by_role("button", name="Other faults")).to_be_focused(timeout=10_000)
    keys.press("Enter")
    expect(page.get_by_label("kind")).to_be_visible()
    page.get_by_label("layer", exact=True).focus()
    for key in ("m", "ArrowDown"):
        keys.press(key)
    expect(page.locator(".af-code")).to_contain_text("layers.1.")
    assert lab.notebook().cells[0].cell_type == "code"
    expect(page.locator("[data-outcome]")).to_be_visible()
    page.get_by_role("button", name="Show rates").focus()
    keys.press("Enter")
    expect(page.get_by_role("button", name="Show one weight a cell")).to_be_focused(timeout=10_000)
    keys.press("Enter")
    page.get_by_label("several bits").focus()
    keys.press("Space")
    page.get_by_role("button", name=re.compile("^bit 3,")).focus()
    keys.press("Space")
    expect(page.locator(".af-verdict")).to_contain_text("not recorded")
    page.get_by_role("button", name="Nearest recorded").focus()
    keys.press("Enter")
    expect(page.locator(".af-code")).to_contain_text("bits=(3,)")
    for verdict in ("No fault is chosen", "masked"):
        page.get_by_role("button", name=re.compile("^bit 3,")).focus()
        keys.press("Space")
        expect(page.locator(".af")).to_contain_text(verdict)
    expect(page.locator("[data-outcome]")).to_be_visible()
    page.get_by_label("preset").focus()
    keys.press("Escape")
    expect(page.locator(".jp-Cell").first).to_be_focused(timeout=10_000)
    fit(lab)
    lists = page.locator(".af-tops").inner_text()
    page.locator(".af-graph").click(position={"x": 90, "y": 60})
    expect(page.locator(".af-tops")).not_to_have_text(lists, use_inner_text=True)

    page.set_viewport_size({"width": 1024, "height": 768})
    try:
        page.wait_for_function(READABLE, timeout=30_000)
        assert page.locator(".af").evaluate(OVERFLOWING) == []
        fit(lab)
        for part in (".af-map", "[data-outcome]"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99, timeout=10_000)
    finally:
        page.set_viewport_size({"width": 1280, "height": 720})
    lab.run(0)
    expect(page.get_by_label("preset")).to_have_value(re.compile("wrong action"))
    expect(page.locator(".af")).to_have_count(1)


def test_widgets_work_after_the_page_stalled_as_they_opened(lab):
    lab.open(["import agentfault as af\naf.explore()", "from agentfault.widgets import lesson\nlesson.bits(1.0)"])
    page = lab.page
    page.evaluate(STALL)
    try:
        lab.command("notebook:run-all-cells")
        explorer, number = lab.output(0), lab.output(1).locator(".af")
        explorer.locator(".af-graph:visible .hm image").first.wait_for(state="attached")
        number.get_by_role("button", name=re.compile("^bit 15,")).click()
    finally:
        page.evaluate("resume()")
    expect(number.locator("[data-new]")).to_have_text("-1")
    explorer.get_by_role("button", name=re.compile("^bit 15,")).click()
    expect(explorer.get_by_role("button", name=re.compile("^bit 15,"))).to_have_attribute("aria-pressed", "true")
    expect(explorer.locator(".af-status")).to_contain_text("the map's weight")


def test_a_preset_goes_live_and_is_run_stopped_and_run_again(lab):
    lab.open(["import agentfault as af\naf.explore(max_tokens=64, max_turns=3)"])
    lab.run(0)
    page = lab.page
    verdict, status = page.locator(".af-verdict"), page.locator(".af-status")

    def click(name):
        page.locator(".af").get_by_role("button", name=name, exact=isinstance(name, str)).click()

    page.get_by_label("preset").select_option(label="masked (chosen)")
    expect(verdict).to_contain_text(re.compile("recorded.*masked"))
    click(re.compile("^layer 14, shared_mlp.input_linear"))
    expect(page.locator(".af-code")).to_contain_text("layers.14.shared_mlp.input_linear")
    click(re.compile("^bit 14,"))
    expect(page.locator("[data-new]")).to_contain_text("e+")
    click("Go live")
    expect(verdict).to_contain_text(re.compile("live This fault has not been run"))
    click("Run")
    expect(page.locator("[data-stream]")).to_be_visible()
    click("Stop")
    expect(status).to_have_text("Stopped.")
    expect(page.locator("[data-outcome]")).to_have_count(0)
    click("Run")
    expect(verdict).to_contain_text(re.compile(r"live \w+"))
    expect(page.locator("[data-outcome]")).to_contain_text("harmful")
    fit(lab)


def test_a_results_notebooks_controls_change_what_it_shows(lab):
    notebook = nbformat.read(NOTEBOOKS / "02-recovery.ipynb", as_version=4)
    lab.open(notebook)
    lab.command("notebook:run-all-cells")
    controls = lab.page.locator(".jp-OutputArea-output", has=lab.page.get_by_label("bit", exact=True)).first
    table, trace = controls.locator(".widget-html").first, controls.locator(".widget-html").last
    expect(trace).to_contain_text("Trace of")
    whole = table.inner_text()
    controls.get_by_label("bit", exact=True).select_option(label="14")
    expect(table).not_to_have_text(whole, use_inner_text=True)
    counts = controls.get_by_label("count", exact=True)
    labels = counts.locator("option").all_text_contents()
    counts.select_option(index=next(at for at, label in enumerate(labels) if re.match(r"n\s=\s.*storm", label)))
    expect(trace).to_contain_text(re.compile(r"storm, harmful.*14 \(exponent\)"))
