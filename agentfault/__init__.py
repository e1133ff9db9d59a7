"""Flip a bit, run an LLM agent, and trace the damage.

    import agentfault as af

    model = af.load_model()
    clean = af.run_agent(model, "agentdojo/slack-u3-i1")
    with af.inject(model, af.sample_faults(model, 1, include_bits=[14])[0]):
        faulty = af.run_agent(model, "agentdojo/slack-u3-i1")
    af.trace(clean, faulty, model=model)

Each name is imported on first use, so reading results never loads torch or Inspect.
"""

import logging
import os
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentfault.agents.run import run_agent as run_agent
    from agentfault.analysis.diagnosis import diagnose as diagnose
    from agentfault.analysis.tracing import Trace as Trace
    from agentfault.analysis.tracing import trace as trace
    from agentfault.campaigns.ranges import profile_ranges as profile_ranges
    from agentfault.campaigns.run import run_campaign as run_campaign
    from agentfault.campaigns.search import find_faults as find_faults
    from agentfault.engine.loading import load_model as load_model
    from agentfault.engine.model import Model as Model
    from agentfault.faults.api import ApiFault as ApiFault
    from agentfault.faults.biterrors import BitErrors as BitErrors
    from agentfault.faults.bitflip import BitFlip as BitFlip
    from agentfault.faults.bitflip import StuckAt as StuckAt
    from agentfault.faults.inject import inject as inject
    from agentfault.faults.sampling import sample_faults as sample_faults
    from agentfault.faults.team import TeamFault as TeamFault
    from agentfault.faults.tool import ToolFault as ToolFault
    from agentfault.faults.transient import ActivationFlip as ActivationFlip
    from agentfault.faults.transient import CacheFlip as CacheFlip
    from agentfault.faults.weight import WeightFault as WeightFault
    from agentfault.guards.protocol import Guard as Guard
    from agentfault.papers.cases import doubtful as doubtful
    from agentfault.papers.cases import pick_run as pick_run
    from agentfault.papers.published import published as published
    from agentfault.papers.published import verdict as verdict
    from agentfault.papers.teams import assess_team as assess_team
    from agentfault.papers.teams import compare_teams as compare_teams
    from agentfault.papers.verdicts import verdicts as verdicts
    from agentfault.records import Run as Run
    from agentfault.server.serving import serve as serve
    from agentfault.studies.designs import Condition as Condition
    from agentfault.studies.designs import Stratum as Stratum
    from agentfault.studies.designs import placebo as placebo
    from agentfault.studies.designs import sweep as sweep
    from agentfault.studies.results import Results as Results
    from agentfault.studies.results import load_results as load_results
    from agentfault.tasks.custom import make_task as make_task
    from agentfault.tasks.registry import list_tasks as list_tasks
    from agentfault.teams.team import Member as Member
    from agentfault.teams.team import Team as Team
    from agentfault.widgets import lesson as lesson
    from agentfault.widgets.colab import set_up_colab as set_up_colab
    from agentfault.widgets.counts import browse as browse
    from agentfault.widgets.entry import explore as explore
    from agentfault.widgets.picker import pick_trace as pick_trace

# Torch's threads otherwise spin while they wait for each other, which slows decoding tenfold once another program
# takes a core. Torch reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# transformers imports torchao if it is installed, which then reports the GPU kernels that it cannot load.
logging.getLogger("torchao").setLevel(logging.ERROR)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())

_HOMES = {
    "ActivationFlip": "faults.transient",
    "ApiFault": "faults.api",
    "BitErrors": "faults.biterrors",
    "BitFlip": "faults.bitflip",
    "CacheFlip": "faults.transient",
    "Condition": "studies.designs",
    "Guard": "guards.protocol",
    "Member": "teams.team",
    "Model": "engine.model",
    "Results": "studies.results",
    "Run": "records",
    "Stratum": "studies.designs",
    "StuckAt": "faults.bitflip",
    "Team": "teams.team",
    "TeamFault": "faults.team",
    "ToolFault": "faults.tool",
    "Trace": "analysis.tracing",
    "WeightFault": "faults.weight",
    "assess_team": "papers.teams",
    "browse": "widgets.counts",
    "compare_teams": "papers.teams",
    "diagnose": "analysis.diagnosis",
    "doubtful": "papers.cases",
    "explore": "widgets.entry",
    "find_faults": "campaigns.search",
    "inject": "faults.inject",
    "lesson": "widgets.lesson",
    "list_tasks": "tasks.registry",
    "load_model": "engine.loading",
    "load_results": "studies.results",
    "make_task": "tasks.custom",
    "pick_run": "papers.cases",
    "pick_trace": "widgets.picker",
    "placebo": "studies.designs",
    "profile_ranges": "campaigns.ranges",
    "published": "papers.published",
    "run_agent": "agents.run",
    "run_campaign": "campaigns.run",
    "sample_faults": "faults.sampling",
    "serve": "server.serving",
    "set_up_colab": "widgets.colab",
    "sweep": "studies.designs",
    "trace": "analysis.tracing",
    "verdict": "papers.published",
    "verdicts": "papers.verdicts",
}
__all__ = list(_HOMES)
__version__ = version("agentfault-lab")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'agentfault' has no attribute {name!r}")
    home = import_module(f"agentfault.{_HOMES[name]}")
    return home if name == "lesson" else getattr(home, name)


def __dir__() -> list[str]:
    return __all__
