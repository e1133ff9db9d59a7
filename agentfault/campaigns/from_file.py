"""From a study file to its runs. All that can be checked without the model's weights is checked first."""

from pathlib import Path

from agentfault.agents.hosted_model import HostedModel
from agentfault.campaigns.cluster import check_portable, connected, run_on_cluster
from agentfault.campaigns.named_tasks import study_cases
from agentfault.campaigns.outline import Outline, outline
from agentfault.campaigns.plan import Designs, Plan
from agentfault.campaigns.progress import Progress, recording
from agentfault.engine.loading import load_model
from agentfault.settings import Settings
from agentfault.studies.keys import StudyFile
from agentfault.studies.shards import WHOLE, Shard


def prepare(study: StudyFile, limit: int | None = None, shard: Shard = WHOLE) -> tuple[Outline | None, Progress]:
    """Plan the study, or `limit` of its tasks, and match it to its folder. This writes nothing."""
    settings, designs = Settings(**study.settings.given(), timed=study.timed), Designs(study.designs())
    cases = study_cases(study.tasks, limit)
    model = None if study.model.hosted else outline(study.model.source())
    counts = {"seed": study.seed, "n_bits": study.n_bits, "clean_runs": study.clean_runs}
    plan = Plan(model.module if model else None, cases, designs, settings, **counts)
    if study.address is not None:
        check_portable(study.model.source() if model else None, plan, named=True)
    return model, Progress(Path(str(study.out)), plan, shard)


def run_study(study: StudyFile, progress: Progress) -> None:
    """On a cluster, only the workers load the weights."""
    source, recorded = study.model.source(), recording(progress.folder, progress.plan, show=True, shard=progress.shard)
    if study.address is not None:
        with connected(study.address), recorded as recorder:
            run_on_cluster(source, recorder, [table for table in study.tasks if table.own])
        return
    with recorded as recorder:
        recorder.run_here(HostedModel(study.model.hosted) if study.model.hosted else load_model(**source))
