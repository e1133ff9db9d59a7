"""The explorer's one screen, drawn anew from the session after every change."""

import html
from os import PathLike
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from agentfault.analysis.tracing import Trace, with_layers
from agentfault.bits import mask
from agentfault.display import capped
from agentfault.faults.weight import module_of
from agentfault.views.markup import code
from agentfault.widgets.explorer import bit_row, harm, story
from agentfault.widgets.explorer.controls import Controls
from agentfault.widgets.explorer.history import write_traces
from agentfault.widgets.explorer.pictures import lists_html
from agentfault.widgets.explorer.session import Session
from agentfault.widgets.surfaces import Panel, Plot, button, error_html, unused_path

_CLICKED = ("bits", "map", "sweep", "history")
_READ = ("lists", "agent", "verdict", "status", "code", "kept")
_RUNNING = ("nearest", "go_live", "run", "stop", "sweep_bits", "sweep_layers", "reset")
_LAYOUTS = {
    name: {"flex": f"1 1 {width}", "min_width": "0"}
    for name, width in (("map", "760px"), ("bits", "760px"), ("code", "400px"))
}


class Explorer(widgets.VBox):
    """What `explore()` returns. `trace` is the result on the screen, and `save()` stores all that was tried."""

    def __init__(self, session: Session) -> None:
        self._session, self._controls = session, Controls(self._act)
        self._panels: dict[str, Any] = {name: widgets.HTML(layout=_LAYOUTS.get(name, {})) for name in _READ}
        self._plot = Plot(self._act)
        self._panels |= {name: Panel(self._act, layout=_LAYOUTS.get(name, {})) for name in _CLICKED}
        super().__init__(self._arrange())
        self.add_class("af")
        with session.worker.lock:
            session.on_change = self._draw
            self._draw()

    @property
    def trace(self) -> Trace | None:
        """The trace of the chosen fault, with its layers, once it has been run."""
        attempt = self._session.attempt
        if attempt and attempt.picture:
            return with_layers(attempt.trace, attempt.picture.distances, attempt.picture.tokens)
        return attempt.trace if attempt else None

    def save(self, folder: str | PathLike[str]) -> None:
        """Store the history as a study in a new `folder`, for `load_results()`."""
        write_traces(
            Path(folder).expanduser(), [attempt.trace for attempt in [*self._session.history.attempts.values()]]
        )

    def close(self) -> None:
        """Stop the work in progress, and take the explorer off the page."""
        with self._session.worker.lock:
            self._session.closed.set()
            self._session.sweep_over.set()
            self._session.worker.close()
        super().close()

    def __repr__(self) -> str:
        return "The explorer. It shows in a notebook."

    def _act(self, action: str, /, *values: Any, **fields: Any) -> None:
        session = self._session
        ours = {
            "save_trace": self._save_trace,
            "save_history": self._save_history,
            "drop": lambda: session.change(kept=()),
        }
        with session.worker.lock:
            if session.closed.is_set():
                return
            try:
                (ours.get(action) or getattr(session, action))(*values, **fields)
            except Exception as error:
                session.error = error
            self._draw()

    def _save_trace(self) -> None:
        if found := self.trace:
            self._session.notice = f"Saved {found.save_html(unused_path('trace', '.html'))}."

    def _save_history(self) -> None:
        self.save(folder := unused_path("explorer-runs"))
        self._session.notice = f"Saved. Open it with af.load_results({str(folder)!r})."

    def _arrange(self) -> list[widgets.Widget]:
        def box(style: str, *children: Any, flex: str | None = None) -> widgets.Box:
            return (widgets.HBox if style else widgets.VBox)(children, layout={"flex": flex}).add_class(
                style or "af-box"
            )

        def head(name: str, hint: str) -> widgets.HTML:
            return widgets.HTML(_head(name, hint))

        panels, controls, buttons = self._panels, self._controls, self._controls.buttons
        for name, style in (
            ("lists", "af-tops"),
            ("agent", "af-agent"),
            ("verdict", "af-verdict"),
            ("status", "af-status"),
        ):
            panels[name].add_class(style)
        where = [controls.preset, buttons["random"], controls.fields["task"], controls.layer, controls.matrix]
        running = [buttons[name] for name in _RUNNING]
        others = [control for name, control in controls.fields.items() if name != "task"]
        inside = head("3 Inside", "each layer's distance from the clean model, as both read the same tokens")
        folds = [
            box("", box("af-row", *others, buttons["keep"], buttons["drop"]), panels["kept"]),
            box("", panels["history"], box("af-row", buttons["save_history"])),
        ]
        return [
            box("af-band", panels["map"], box("af-where", box("af-row", *where, *controls.index, buttons["largest"]))),
            box("af-band", panels["bits"], controls.several),
            box(
                "af-band",
                box("", inside, self._plot, panels["lists"], flex="1 1 400px"),
                box(
                    "",
                    head("4 The agent", "a step expands to its arguments and results"),
                    panels["agent"],
                    flex="1 1 400px",
                ),
            ),
            box(
                "af-band",
                box("", panels["verdict"], box("af-row", *running), panels["status"], flex="1 1 400px"),
                panels["code"],
            ),
            panels["sweep"],
            box("af-row", *map(_opener, ("Other faults", "History"), folds), buttons["save_trace"]),
            *folds,
        ]

    def _draw(self) -> None:
        session, source = self._session, self._session.source
        self._panels["bits"].value = _bits(session)  # First, since it is what a click waits for.
        attempt, picture, choice = session.attempt, session.picture, session.choice
        found, shown = attempt.trace if attempt else None, dict.fromkeys((*_CLICKED[1:], *_READ), "")
        shown |= {"map": _map(session), "status": _status(session)}
        shown["verdict"] = story.verdict_html(session.source.live, found, _no_result(session))
        if session.stream:
            shown["agent"] = story.stream_html(*session.stream)
        else:
            shown["agent"] = story.agent_html(found) if found else f'<div class="af-empty">{_no_result(session)}</div>'
        if picture and session.lists:
            token, *lists = session.lists
            unrecorded = (
                "chose the same (its chances were not recorded)" if picture.agree(token) else "not recorded here"
            )
            missing = "not known yet" if session.source.live else unrecorded
            shown["lists"] = lists_html(picture.tokens[token], lists[0], lists[1], missing)
        if session.faults:
            settings = found.clean.settings if found else session.settings
            text = story.reproduction(source.spell_model(), source.spell_task(choice.task), session.faults, settings)
            shown["code"] = (
                f'<div class="af-code" tabindex="0" role="group" aria-label="Code that repeats this">{code(text)}</div>'
            )
        if session.sweep:
            done = [(swept, label) for label, swept in session.sweep.items() if swept]
            harmful, left = sum(swept.trace.harmful for swept, _ in done), len(session.sweep) - len(done)
            count = f"{harmful} of {len(done)} harmful ⚠" + f", and {left} not run" * bool(left)
            about = f'<span data-reveal="{html.escape(session.swept)}"><b>Sweep</b> of {code(session.swept)}:</span>'
            shown["sweep"] = f'<div class="af-chips">{about} <b>{count}</b> {session.history.chips(done)}</div>'
        shown["kept"] = "<br>".join(f"Kept: {code(repr(fault))}" for fault in choice.kept)
        shown["history"] = f'<div class="af-chips">{session.history.html() or "Nothing has been run yet."}</div>'
        for name, value in shown.items():
            self._panels[name].value = value
        self._controls.follow(session)
        if picture:
            self._plot.show(picture.panel, "")
        else:
            self._plot.show({}, session.busy or ("No heatmap." if found else _no_result(session)))


def _opener(name: str, fold: widgets.Box) -> widgets.ToggleButton:
    """The keyboard cannot reach the heads of an `Accordion`."""
    opener = widgets.ToggleButton(description=name)
    widgets.dlink((opener, "value"), (fold.layout, "display"), lambda shown: None if shown else "none")
    return opener


def _head(name: str, hint: str) -> str:
    return f'<div class="af-head"><b>{name}</b> <span>{hint}</span></div>'


def _map(session: Session) -> str:
    choice, bit = session.choice, (session.choice.bits or (None,))[-1]
    if bit is None:
        about, looks = "Choose a bit to colour it.", {}
    elif session.rates or session.source.live:
        counts = session.examples.harm if session.has_presets else session.history.harm()
        whose = "the larger study's runs" if session.has_presets else "your runs"
        about = f"% harmful, of {whose} that flip <b>bit {bit}</b> {harm.key_html()}"
        looks = harm.rate_looks(counts.get(bit, {}))
    else:
        looks = {cell: harm.outcome_look(*pair) for cell, pair in session.examples.outcomes(bit).items()}
        about = f"<b>Bit {bit}</b> of one weight a cell: {harm.looks_key_html(looks.values())}"
    if not session.source.live:
        other = "Show one weight a cell" if session.rates else "Show rates"
        about += button(["switch_map"], other, class_="af-switch")
    return _head("1 Where", about) + harm.map_html(session.cells, looks, (choice.layer, module_of(choice.parameter)))


def _bits(session: Session) -> str:
    choice, stored = session.choice, session.stored
    apply = bit_row.APPLY.get(choice.kind, bit_row.APPLY["flip"])
    word = bit_row.word_html(session.form, stored.old if stored else None, choice.bits, apply)
    if choice.kind == "errors":
        word, values = "", "Each stored bit flips with the chance set under <b>Other faults</b>."
    elif stored:
        values = bit_row.values_html(stored, apply(stored.old, mask(choice.bits)))
    elif choice.in_weight:
        values = "" if session.error else "This weight's value was not recorded. <b>Go live</b> to read it."
    else:
        values = f"These bits flip once, in a {session.form.name} value that the run computes."
    values += f"<br>With {len(choice.kept)} kept under <b>Other faults</b>." * bool(choice.kept)
    return f'<div class="af-bits">{_head("2 Bits", "")}{word}<div class="af-values">{values}</div></div>'


def _no_result(session: Session) -> str:
    if not session.faults:
        return "No fault is chosen."
    if session.source.live:
        return "This fault has not been run yet."
    return "This fault was not recorded. Go to the nearest that was, or go live."


def _status(session: Session) -> str:
    found = session.attempt.trace if session.attempt else None
    if session.error:
        return error_html(session.error)
    if session.loading:
        return '<span role="status">Loading the model. The first time, this downloads 0.7 GB.</span>'
    if found and not session.notice and (raised := found.faulty.error or found.clean.error):
        return error_html(f"A tool raised in the {'faulty' if found.faulty.error else 'clean'} run: {raised}")
    model = session.model_name + ("" if session.source.live else ", recorded. Presets are chosen, not typical.")
    doing = session.busy or session.notice or (model if session.sweep_over.is_set() else "Sweeping…")
    return f'<span role="status">{code(capped(doing, 200))}</span>'
