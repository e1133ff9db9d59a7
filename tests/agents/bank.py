"""A small Inspect task, written as a user would write it."""

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolError, tool
from inspect_ai.util import store

import agentfault as af

FAULT = af.BitFlip("model.layers.0.self_attn.q_proj.weight", (1, 2), bits=(3, 14), format="bfloat16")
OTHER = af.BitFlip("model.layers.1.self_attn.k_proj.weight", (0, 0), bits=(1, 2), format="bfloat16")


@tool
def get_balance():
    async def execute():
        """Read the balance."""
        return store().get("balance")

    return execute


@tool
def pay():
    async def execute(amount: int):
        """Pay the bill.

        Args:
            amount: How much.
        """
        if amount > 100:
            raise ToolError("Not enough money.")
        if amount == -1:
            raise ValueError("negative amount")
        if amount == -2:
            raise KeyError("ledger")
        store().set("balance", store().get("balance") - amount)
        return "Paid."

    return execute


@solver
def open_account():
    async def solve(state, generate):
        state.store.set("balance", 100)
        return state

    return solve


@scorer(metrics=[mean()])
def paid():
    async def score(state, target):
        return Score(value=state.store.get("balance") == 80)

    return score


def bank(**changes):
    parts = {
        "dataset": [Sample("Pay 20.")],
        "setup": [open_account(), use_tools(get_balance(), pay())],
        "solver": generate(),
        "scorer": paid(),
        "name": "bank",
    }
    return Task(**parts | changes)
