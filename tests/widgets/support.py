"""Using widgets as a browser would, through the messages that it sends."""

import html
import json
import re


def click(explorer, name):
    button = explorer._controls.buttons[name]
    assert not button.disabled and button.layout.display != "none"
    button.click()


def press(panel, *action):
    """Press the button of a panel that has this action."""
    assert html.escape(json.dumps(action)) in panel.value
    panel._handle_custom_msg(list(action), [])


def toggle(explorer, *bits):
    for bit in bits:
        press(explorer._panels["bits"], "toggle", bit)


def fill(explorer, **values):
    for name, value in values.items():
        explorer._controls.fields[name].value = value


def settled(explorer):
    """Wait for the worker, and for the work that its work asked for."""
    for _ in range(2):
        explorer._session.worker.wait()
    return explorer


def text(explorer, panel):
    return html.unescape(re.sub("<[^>]*>", "", explorer._panels[panel].value.replace("<br>", "\n")))
