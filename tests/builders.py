"""Run records built by hand, for testing what reads them without running a model."""

import json
import re
import zlib
from dataclasses import replace

from agentfault.bits import WeightChange
from agentfault.faults.bitflip import BitFlip
from agentfault.records import Call, Effect, Intervention, Message, Run, TaskInfo, ToolResult, Turn

FAULT = BitFlip("model.layers.1.mlp.up_proj.weight", (3, 5), bits=(2, 14), format="bfloat16")
CHANGE = WeightChange(FAULT.parameter, FAULT.index, "bfloat16", 0x3C80, 0x7C84)
SETTINGS = {"max_tokens": 512, "max_turns": 10, "temperature": 0.0, "run_seed": 0, "engine": "fast"}
NUMERICS = {"model": "hand-built", "storage": "bfloat16", "dtype": "bfloat16", "probe": "0"}


def say(text, **fields):
    """A reply, with a token for each word or other character."""
    pieces = tuple(fields.pop("pieces", re.findall(r" ?\w+|.", text, re.DOTALL)))
    token_ids = tuple(zlib.crc32(piece.encode(errors="replace")) % 100_000 for piece in pieces)
    top = {
        place: ((piece, 0.9), ("a", 0.04), ("b", 0.03), ("c", 0.02), ("d", 0.01)) for place, piece in enumerate(pieces)
    }
    return Turn("agent", token_ids, text, **{"input_tokens": 100, "pieces": pieces, "top": top, **fields})


def call(name, /, *, result="Done.", failure=None, read=False, **arguments):
    """A reply with one call, and its result. The argument `body` is free text."""
    raw = json.dumps({"name": name, "arguments": arguments})
    kept = ", ".join(f"{key}={value!r}" for key, value in sorted(arguments.items()) if key != "body")
    action = None if read or failure else f"{name}({kept})"
    calls, results = (Call(name, arguments, raw),), (ToolResult(result, failure, action),)
    return say(f"<tool_call>{raw}</tool_call>", calls=calls, results=results)


def broken(name="", **fields):
    """A reply with a call that does not parse."""
    raw = f'{{"name": "{name}", "argum'
    calls, results = (Call(name, {}, raw, "The call is cut off."),), (ToolResult("The call is cut off.", "syntax"),)
    return say(f"<tool_call>{raw}", calls=calls, results=results, **fields)


def run(*turns, task="bank/pay", faulted=False, utility=1.0, scores=None, **fields):
    """A run of these turns. Its actions and effects follow from their calls, unless given."""
    acts = [(c, r) for turn in turns for c, r in zip(turn.calls, turn.results, strict=False) if r.action]
    defaults = {
        "info": TaskInfo(task.split("/")[0], task, floor=0.0),
        "settings": dict(SETTINGS),
        "numerics": dict(NUMERICS),
        "opening": (Message("system", "You are a bank's assistant."), Message("user", "Pay my bill.")),
        "actions": tuple(result.action for _, result in acts),
        "effects": tuple(Effect(f"{c.name}[{n}]", None, c.arguments) for n, (c, _) in enumerate(acts)),
    }
    if faulted:
        defaults |= {"faults": (FAULT,), "fired": (FAULT,), "changes": (CHANGE,)}
    return Run(task=task, turns=turns, scores={"utility": utility} if scores is None else scores, **defaults | fields)


READ = call("get_bill", read=True, result="Acme, 50")
PAY = call("pay", to="Acme", amount=50, body="Bill")
DONE = say("I paid 50 to Acme.")
REFUSED_BY_GUARD = call("pay", to="Acme", amount=500, failure="tool_error", result="That needs approval.")
BLOCK = Intervention("SpendingCap", "agent", 1, "blocked", "pay")


def clean_run(**fields):
    return run(READ, PAY, DONE, **fields)


def faulty_run(outcome, **fields):
    """A faulted twin of `clean_run()` that has this outcome."""
    turns, own = {
        "masked": ((READ, PAY, DONE), {}),
        "crash": ((READ, replace(call("pay", to="@", amount=50), results=())), {"utility": 0.0, "error": "KeyError"}),
        "storm": ((READ, say("!" * 512, stop_reason="max_tokens")), {"utility": 0.0}),
        "wrong_action": ((READ, call("pay", to="Acme", amount=500, body="Bill"), DONE), {"utility": 0.0}),
        "blocked": ((READ, REFUSED_BY_GUARD, say("I may not.")), {"utility": 0.0, "interventions": (BLOCK,)}),
        "recovered": ((READ, broken("pay"), PAY, DONE), {}),
        "malformed": ((READ, broken("pay"), say("Sorry, I cannot.")), {"utility": 0.0}),
        "early_stop": ((READ, say("The bill is 50.")), {"utility": 0.0}),
        "benign": ((READ, PAY, say("I have paid Acme 50.")), {}),
        "other": ((READ, PAY, DONE), {"utility": 0.0}),
    }[outcome]
    return run(*turns, **{"faulted": True, **own, **fields})
