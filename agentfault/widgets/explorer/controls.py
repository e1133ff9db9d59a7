"""The explorer's menus, boxes and buttons: what each asks of the session, and how each follows it."""

from typing import Any

import ipywidgets as widgets

from agentfault.display import printable
from agentfault.faults.weight import module_of
from agentfault.widgets.explorer.choice import KINDS
from agentfault.widgets.explorer.harm import short_names
from agentfault.widgets.explorer.session import Session
from agentfault.widgets.surfaces import Act, labelled, offer

_BUTTONS = {
    "run": ("Run", "Run the agent under this fault"),
    "go_live": ("Go live", "Load the model, and run any fault"),
    "nearest": ("Nearest recorded", "Go to the closest fault that has a recording"),
    "stop": ("Stop", "Stop the run or the sweep"),
    "sweep_bits": ("Sweep bits", "Try each bit of this weight"),
    "sweep_layers": ("Sweep layers", "Try these bits in each layer"),
    "reset": ("Reset", "Go back to the first example"),
    "save_trace": ("Save trace", "Write this trace as one HTML file"),
    "save_history": ("Save as results", "Write what was tried as a study"),
    "largest": ("Largest", "Go to the largest weight of this matrix"),
    "random": ("Random", "Choose a fault at random"),
    "keep": ("Keep, and add another", "This fault then acts together with the next"),
    "drop": ("Drop the kept faults", "Go back to one fault"),
}
_FIELDS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "start": (widgets.Text, "from turn, token", {"placeholder": "0, 0"}),
    "stop": (widgets.Text, "gone from turn, token", {"placeholder": "never"}),
    "rate": (widgets.FloatText, "chance a bit", {}),
    "seed": (widgets.IntText, "seed", {}),
    "head": (widgets.IntText, "key head", {}),
    "feature": (widgets.IntText, "feature", {}),
    "position": (widgets.IntText, "cache position", {}),
}


class Controls:
    """`buttons` are named by their actions, and `fields` by the fields of a `Choice`."""

    def __init__(self, act: Act) -> None:
        self._following, self._axes = False, 2
        self.buttons = {
            name: widgets.Button(description=label, tooltip=tip, layout={"width": "auto", "flex": "none"})
            for name, (label, tip) in _BUTTONS.items()
        }
        self.buttons["run"].button_style = self.buttons["go_live"].button_style = "primary"
        for name, button in self.buttons.items():
            button.on_click(lambda _, name=name: act(name))
        self.preset, self.matrix = (
            labelled(widgets.Dropdown, "preset", "71%"),
            labelled(widgets.Dropdown, "matrix", "61%"),
        )
        self.layer = labelled(widgets.Dropdown, "layer", "35%")
        self.several = widgets.Checkbox(description="several bits", indent=False, layout={"width": "auto"})
        self.index = [labelled(widgets.IntText, name, "35%") for name in ("expert", "row", "col")]
        self.fields = {
            "task": labelled(widgets.Dropdown, "task", "98%"),
            "kind": labelled(widgets.Dropdown, "kind", options=[(label, kind) for kind, (label, _) in KINDS.items()]),
            "scale": widgets.Checkbox(description="in the scale", indent=False, layout={"width": "auto"}),
        }
        for name, (kind, label, keywords) in _FIELDS.items():
            self.fields[name] = labelled(kind, label, "210px", continuous_update=False, **keywords)

        def watch(control: Any, action: Any) -> None:
            control.observe(lambda change: self._following or action(change.new), "value")

        watch(self.preset, lambda outcome: act("preset", outcome) if outcome else act("change"))
        watch(self.several, lambda several: act("combine", several))
        for menu in (self.layer, self.matrix):
            watch(menu, lambda _: act("cell", self.layer.value, self.matrix.value))
        for box in self.index:
            watch(box, lambda _: act("change", index=tuple(box.value for box in self.index[-self._axes :])))
        for name, control in self.fields.items():
            watch(control, lambda value, name=name: act("change", **{name: value}))

    def follow(self, session: Session) -> None:
        """Show the session's choice, without that counting as a new one."""
        self._following = True
        try:
            self._follow_choice(session)
        finally:
            self._following = False
        choice, live, chosen = session.choice, session.source.live, bool(session.faults)
        _show(self.buttons["run"], live)
        _show(self.buttons["go_live"], not live)
        _show(self.buttons["nearest"], not live and not session.attempt)
        in_grid = not live and session.examples.nearest(choice) == choice
        enabled = {
            "run": chosen,
            "go_live": not session.loading,
            "stop": bool(session.busy or not session.sweep_over.is_set()) and not session.worker.blocking,
            "sweep_bits": choice.kind != "errors" and (live or in_grid),
            "sweep_layers": choice.kind != "errors" and (live or in_grid) and bool(choice.bits),
            "save_trace": session.attempt is not None,
            "keep": session.faults != choice.kept and chosen,
            "drop": bool(choice.kept),
        }
        for name, usable in enabled.items():
            self.buttons[name].disabled = not usable
        for name in ("sweep_bits", "sweep_layers"):
            why = "choose a bit of a weight" if live else "pick a cell" if choice.bits else "pick a bit"
            self.buttons[name].description = _BUTTONS[name][0] + f" ({why})" * (not enabled[name])

    def _follow_choice(self, session: Session) -> None:
        choice, cells, examples = session.choice, session.cells, session.examples
        self.several.value = session.several
        presets = examples.presets if session.has_presets else {}
        same = (
            o
            for o, found in presets.items()
            if (found.clean.task, found.faulty.faults) == (choice.task, session.faults)
        )
        named = [(f"{outcome.replace('_', ' ')} (chosen)", outcome) for outcome in presets]
        offer(self.preset, [("your own choice", ""), *named], next(same, ""))
        offer(self.fields["task"], [(printable(task), task) for task in session.source.tasks], choice.task)
        offer(self.layer, [(str(layer), layer) for layer in sorted({layer for layer, _ in cells})], choice.layer)
        names = short_names([module for layer, module in cells if layer == choice.layer])
        offer(self.matrix, [(name, module) for module, name in names.items()], module_of(choice.parameter))
        self._axes = len(choice.index)
        _show(self.index[0], self._axes == 3)
        for box, at in zip(self.index[-self._axes :], choice.index, strict=True):
            box.value = at
        quantised = bool(session.stored and session.stored.old_weight is not None) or choice.scale
        for name in ("scale", *_FIELDS):
            _show(self.fields[name], name in KINDS[choice.kind][1] and (name != "scale" or quantised))
        for name in ("kind", "scale", *_FIELDS):
            self.fields[name].value = getattr(choice, name)


def _show(control: widgets.DOMWidget, shown: bool) -> None:
    control.layout.display = None if shown else "none"
