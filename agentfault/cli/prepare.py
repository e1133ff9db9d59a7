"""`agentfault prepare`: what a lecturer runs before class."""

import argparse
import time

_ABOUT = "check the recorded examples, fetch the default model, and time a live run"


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser("prepare", help=f"before class: {_ABOUT}", description=f"Before class: {_ABOUT}.")
    parser.add_argument("--no-model", action="store_true", help="only check the recordings, with no download")
    parser.set_defaults(func=prepare)


def prepare(args: argparse.Namespace) -> None:
    from agentfault.analysis.tracing import trace
    from agentfault.widgets.explorer.examples import Examples

    examples = Examples()
    if missing := sum(examples.picture(found) is None for found in examples.traces()):
        raise ValueError(
            f"{missing} recorded examples in {examples.folder} have no heatmap. Install the package again."
        )
    print(f"The recordings are ready: {len(examples.presets)} presets, and a grid of {len(examples.grid)} runs.")
    if args.no_model:
        return

    from agentfault import inject, load_model, run_agent

    model, recorded = load_model(dtype=examples.arithmetic), examples.opening
    if model.revision != examples.model["revision"]:  # The notebooks use the newest, and the explorer the recorded one.
        model = examples.load_model()
    print(f"The model is ready: {model.name}.")
    settings = {name: recorded.clean.settings[name] for name in ("max_tokens", "max_turns")}
    started = time.monotonic()
    clean = run_agent(model, recorded.clean.task, **settings)
    with inject(model, recorded.faulty.faults):
        found = trace(clean, run_agent(model, clean.task, **settings), model=model)
    print(f"The opening example took {time.monotonic() - started:.0f} s live, with its clean run and its heatmap.")
    same = (
        "as recorded" if found.outcome == recorded.outcome else f"not {recorded.outcome}: this CPU rounds differently"
    )
    print(f"Its outcome here is {found.outcome}, {same}.")
