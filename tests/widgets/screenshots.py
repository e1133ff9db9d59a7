"""Write the explorer's screenshots, at 1280 by 720 in both themes.

python -m tests.widgets.screenshots
"""

from pathlib import Path

from tests.widgets.lab import jupyterlab

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"


def fit(lab):
    """Wait for the heatmap, and scroll the explorer to the top."""
    lab.page.locator(".af-graph:visible .hm image").first.wait_for(state="attached")
    lab.page.locator(".af").evaluate("explorer => explorer.scrollIntoView()")


def main():
    IMAGES.mkdir(exist_ok=True)
    with jupyterlab() as lab:
        lab.open(["import agentfault as af\n\naf.explore()"])
        lab.run(0)
        for theme in ("Light", "Dark"):
            lab.set_theme(theme)
            fit(lab)
            lab.page.screenshot(path=IMAGES / f"explorer-{theme.lower()}.png")


if __name__ == "__main__":
    main()
