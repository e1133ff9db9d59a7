"""The explorer's response times, in real JupyterLab in headless Chromium, against their targets.

    python -m tests.benchmarks.explorer [REPEATS]

Each time is taken in the page, from the click until the page holds the answer.
"""

import os
import sys
from statistics import median

from tests.widgets.lab import NOTEBOOK, jupyterlab

TARGETS = {"appears": 3.0, "bit click, idle": 0.1, "bit click, agent running": 0.1, "heatmap": 2.0, "stop": 1.0}
HELPERS = """() => {
    window.$ = (selector) => document.querySelector(selector);
    window.labelled = (start) => $(`[aria-label^="${start}"]`);
    window.named = (name) => [...document.querySelectorAll(".af .jupyter-button")].find((b) => b.textContent == name);
    window.drawn = () => Boolean($(".af-graph:not([hidden]) .hm image"));
    window.until = async (holds) => {
        for (const end = Date.now() + 120_000; !holds(); await new Promise(requestAnimationFrame))
            if (Date.now() > end) throw new Error(`Never true: ${holds}`);
    };
    window.timed = async (act, ...stages) => {
        const started = performance.now();
        act();
        for (const stage of stages) await until(stage);
        return (performance.now() - started) / 1000;
    };
    window.toggle = (bit) => {
        const parts = [() => labelled(`bit ${bit},`).ariaPressed, () => $(".af-code").textContent];
        const changes = parts.map((part) => ((before) => () => part() != before)(part()));
        return timed(() => labelled(`bit ${bit},`).click(), ...changes);
    };
    window.start = async () => {
        await until(() => named("Stop").disabled);
        named("Run").click();
        await until(() => $("[data-stream=faulty]"));
    };
}"""


def measure(repeats):
    times = {name: [] for name in TARGETS}
    with jupyterlab() as lab:
        do = lab.page.evaluate
        for _ in range(repeats):  # A fresh kernel each time, so that the imports count.
            lab.open(["import agentfault as af\naf.explore()"])
            do(HELPERS)
            do(f"{NOTEBOOK}.content.activeCellIndex = 0")
            times["appears"].append(do("timed(() => jupyterapp.commands.execute('notebook:run-cell'), drawn)"))
        do("labelled('layer 14, shared_mlp.input_linear').click()")
        do("until(() => $('.af-code').textContent.includes('layers.14.'))")
        times["bit click, idle"] = [do(f"toggle({bit})") for _ in range(repeats) for bit in (0, 14)]
        do("named('Go live').click()")
        do("until(() => $('.af-live') && drawn())")
        for n in range(repeats):  # Bit 14 stays on, so each run is a storm that lasts.
            act = f"() => labelled('bit {n % 14},').click()"
            times["heatmap"].append(do(f"timed({act}, () => !drawn(), drawn)"))
            do("start()")
            times["stop"].append(
                do("timed(() => named('Stop').click(), () => $('.af-status').textContent == 'Stopped.')")
            )
            do("start()")
            times["bit click, agent running"].append(do("toggle(15)"))
            do("until(() => named('Stop').disabled && drawn())")
    return times


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores. Seconds, and the median as a share of the target.")
    for name, seconds in measure(int(sys.argv[1]) if sys.argv[1:] else 5).items():
        middle = median(seconds)
        print(f"{name:<26} median {middle:6.3f}  worst {max(seconds):6.3f}  share {middle / TARGETS[name]:.2f}")
