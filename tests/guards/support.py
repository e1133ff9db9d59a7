from agentfault.agents.jobs import Job, run_jobs
from agentfault.settings import Settings
from agentfault.tasks.registry import resolve_tasks


def run_all(model, task, plans, **common):
    """{name: (faults, settings)} as {name: run}, in one eval."""
    (case,) = resolve_tasks(task)
    jobs = {Job(case, tuple(faults), Settings(**common | own)): name for name, (faults, own) in plans.items()}
    runs = {}
    run_jobs(model, jobs, lambda job, run: runs.update({jobs[job]: run}))
    return runs


def acts(run):
    return [(i.by, i.action) for i in run.interventions]


def tokens(run):
    return [turn.token_ids for turn in run.turns]
