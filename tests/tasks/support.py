"""Runs tasks through the real pipeline with scripted replies."""

from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks
from tests.scripted import scripted_model


def run_scripts(tasks, scripts, **settings):
    """The run of each task, by name. `scripts` has each task's replies by turn."""
    model = scripted_model(lambda request, _: scripts[request.noise[1]][request.noise[-1]])
    jobs = [Job(case, (), Settings(**{"max_tokens": 4000} | settings)) for case in resolve_tasks(tasks)]
    runs = {}
    run_jobs(model, jobs, lambda _, run: runs.update({run.task: run}))
    return runs


def run_script(task, *replies, **settings):
    (case,) = resolve_tasks(task)
    return run_scripts(case, {case.name: replies}, **settings)[case.name]


def results(run):
    return [result for turn in run.turns for result in turn.results]
