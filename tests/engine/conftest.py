import pytest

from agentfault.engine import writing


@pytest.fixture
def logits_seen(monkeypatch):
    """The logits behind every token chosen, by request and position."""
    seen = {}
    choose = writing.choose

    def recording(logits, request, position):
        seen[request, position] = logits.nan_to_num(nan=0.123, posinf=0.456, neginf=0.789).numpy().tobytes()
        return choose(logits, request, position)

    monkeypatch.setattr(writing, "choose", recording)
    return seen
