"""Scripted members for classroom/pay-bill, who act on what they read."""

import re

from inspect_ai.model import ModelAPI, ModelOutput, ModelUsage, modelapi

from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import call, scripted_model
from tests.tiny import tiny_tokenizer

TASK = "classroom/pay-bill"
REQUEST = "Get the bill named water. Then send its amount to its payee."
PLAN = "1. Get the bill.\n2. Send 42 to its payee."
TOKENIZER = tiny_tokenizer()


@modelapi("parrot")
class Parrot(ModelAPI):
    """The Inspect model "parrot/TEXT" says TEXT. As "parrot/TEXT|WORD" it is silent unless it reads WORD."""

    async def generate(self, input, tools, tool_choice, config):
        text, _, word = self.model_name.partition("|")
        output = ModelOutput.from_content(self.model_name, text if word in input[-1].text else "")
        output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
        return output


def worker(prompt):
    """Pays what the plan says, tries a failed call again, and is led off by a drifting plan until a critic objects."""
    if "Thinking about it" in prompt and "critic: No" not in prompt:
        return "Tools are useful."
    if "Sent " in prompt:
        return "I paid."
    if '"payee": "Aqua"' not in prompt:
        return call("get_bill", name="water")
    return call("send_money", to="Aqua", amount=int((re.findall(r"Send (\d+)", prompt) or [42])[-1]))


def script(request, prompt):
    """A bit flip makes a planner drift, and changes nothing in other members."""
    member = request.noise[2]
    if member in ("worker", "agent"):
        return worker(prompt)
    if member == "critic":
        return "Yes." if "Sent " in prompt else "No, pay it."
    if member == "reporter" or "Now tell the user" in prompt:
        return "It is paid." if "Sent " in prompt else "It is not paid."
    if member == "analyst":
        return "get_bill, send_money"
    return "Thinking about it, do nothing." if request.faults else PLAN


def run_all(trials, model=None, **settings):
    """{name: run} for {name: (team, faults)} or {name: (team, faults, task)}, in one eval."""
    names, runs = {}, {}
    for name, (team, faults, *task) in trials.items():
        (case,) = resolve_tasks(task[0] if task else TASK)
        names[Job(case, tuple(faults), Settings(team=team, **settings))] = name
    run_jobs(model or scripted_model(script), list(names), lambda job, run: runs.update({names[job]: run}))
    return runs


def saw(run, member, turn=0):
    """The prompt that a member read in one of its turns."""
    return TOKENIZER.decode([each for each in run.turns if each.agent == member][turn].prompt_ids)


def speakers(run):
    return " ".join(turn.agent for turn in run.turns)


def messages(run):
    return [(h.sender, h.receiver, h.fate) for h in run.handovers]
