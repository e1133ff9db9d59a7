"""When a study stops being unfinished, and when it starts again."""

import pytest

import agentfault as af
from agentfault.studies.saving import StoreWriter
from tests.campaigns.studies import tasks
from tests.scripted import scripted_model
from tests.studies.synthetic import only


@pytest.mark.slow
def test_a_mistaken_large_call_can_be_repeated_smaller(tmp_path, monkeypatch):
    model, add, added = scripted_model(lambda *_: "Yes."), StoreWriter.add, []

    def campaign(faults):
        return af.run_campaign(model, tasks(), faults=faults, out=tmp_path, progress=False)

    def interrupted(writer, run_id, *arguments, **place):
        if len(added) == 9:
            raise KeyboardInterrupt
        added.append(add(writer, run_id, *arguments, **place))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "add", interrupted)
        campaign([20, af.placebo(20)])
    assert af.load_results(tmp_path).unfinished == "Unfinished: 9 of 82 runs"
    smaller = campaign(1)
    # The runs past the new plan are those that were quick, so they are kept and enter no rate.
    assert smaller.unfinished == "" and len(smaller.runs) >= 9 and only(smaller.outcomes(), outcome="masked").n == 2
    campaign(3)
    assert only(campaign(2).outcomes(), outcome="masked").n == 6
    af.load_results(tmp_path).discard("say/0:fresh:0")
    assert only(campaign(1).outcomes(), outcome="masked").n == 6


def test_a_file_that_was_cut_at_the_end_of_a_line_is_not_whole(study):
    study.task("bank/pay", ["masked", "storm", "storm"])
    assert study.load().discard("run-3").unfinished == ""
    path = study.folder / "runs-0001.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    with StoreWriter(study.folder):
        pass
    with pytest.warns(UserWarning, match="lost 1 of 3 runs"):
        af.load_results(study.folder).outcomes()
