import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentfault as af
from agentfault.analysis.outcomes import OUTCOMES
from agentfault.analysis.tracing import with_layers
from agentfault.bits import WeightChange
from agentfault.faults.api import ApiFault
from agentfault.records import Effect, Firing, Intervention, Message, TaskInfo, ToolResult
from agentfault.views.heatmap import HIGHEST, LOWEST, Heatmap
from agentfault.views.transcripts import marked_reply
from tests.builders import CHANGE, DONE, PAY, READ, SETTINGS, call, clean_run, faulty_run, run, say

HOSTILE = "<script>x</script><img src=x onerror=y>$a$ \\(b\\) &lt; \x1b[2J\x9b\r\u202e\ud800"
OUR_TAGS = {"div", "p", "b", "i", "br", "code", "samp", "mark", "span", "table", "tr", "th", "td", "details", "summary"}


class Page(HTMLParser):
    """The tags of a view, and its text with the tags that are open around it."""

    def __init__(self, shown):
        super().__init__()
        self.tags, self.open, self.texts = set(), [], []
        self.feed(shown._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.open += [tag] * (tag != "br")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.texts.append((data, set(self.open)))

    def text(self, inside=None, outside=None):
        return [text for text, tags in self.texts if (inside is None or inside in tags) and outside not in tags]


@pytest.mark.parametrize(
    ("old", "new", "shown"), [(0x3F00, 0x7F00, "1.70141e+38"), (0x3F80, 0x7F80, "inf"), (0x3FC0, 0x7FC0, "nan")]
)
def test_a_weight_change_shows_its_place_bits_and_values(old, new, shown):
    change = WeightChange("up.weight", (3, 5), "bfloat16", old, new)
    page = Page(change)
    assert page.text("mark") == ["0", "1"]
    for view in (repr(change), "".join(page.text())):
        assert all(part in view for part in ("up.weight[3, 5]", "bit 14 (exponent)", f"0x{new:04X}", shown))


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_every_outcome_shows_its_verdict_and_weight(outcome):
    found = af.trace(clean_run(), faulty_run(outcome))
    for view in (repr(found), "".join(Page(found).text())):
        assert all(part in view for part in (outcome, found.evidence, CHANGE.parameter, "Pay my bill."))


def test_the_shared_turns_are_folded_and_the_first_differences_marked():
    found = af.trace(clean_run(), faulty_run("wrong_action"))
    page = Page(found)
    assert "get_bill()" in page.text("details")
    assert "get_bill()" not in page.text(outside="details")
    assert {" 50", " 500", "pay(to='Acme', amount=500, body='Bill')"} <= set(page.text("mark"))
    assert '"amount":⟦ 500⟧' in repr(found)


@pytest.mark.parametrize(
    ("text", "pieces", "prefix", "other", "line"),
    [
        ("{ab}", ["a", "b", "}"], "{", "{ac}", ("{a", "b", "}")),
        ("a", ["a", "<end>"], "", "ab", ("a", "<end>", "")),
        ("é!", ["\ufffd", "\ufffd", "!"], "", "è!", ("", "é", "!")),
    ],
)
def test_the_marked_token_is_found_in_the_reply(text, pieces, prefix, other, line):
    assert marked_reply(say(text, pieces=pieces), 1, prefix=prefix, other=other)[1:] == line


def views(shown):
    return repr(shown), "".join(Page(shown).text())


@pytest.mark.parametrize("tokens", ["the same", "none in the faulty run", "none"])
def test_a_reply_that_differs_only_as_delivered_is_the_first_divergence(tokens):
    bare = {"token_ids": (), "pieces": (), "top": {}}
    clean = replace(DONE, **bare) if tokens == "none" else DONE
    faulty = replace(DONE, text="I paid 70 to Acme.", **({} if tokens == "the same" else bare))
    found = af.trace(run(READ, clean), run(READ, faulty, faulted=True))
    split = found.first_divergence
    assert (split.turn, split.token, split.delivered) == (1, 0 if tokens == "none" else 2, True)
    assert (split.clean, split.faulty) == ("50 to Acme.", "70 to Acme.")
    assert "I paid ⟦7⟧0" in repr(found) and "get_bill()" not in Page(found).text(outside="details")


def test_a_call_that_a_fault_rewrote_is_marked_and_its_new_spelling_is_not():
    rewritten = replace(PAY, text='{"name": "pay"}', calls=call("pay", amount=7).calls)
    shown = repr(af.trace(clean_run(), run(READ, rewritten, DONE, faulted=True)))
    assert re.findall("⟦(.*?)⟧", shown) == ["pay(to='Acme', amount=50, body='Bill')", "pay(amount=7)"]


def test_firings_interventions_and_repeated_executions_are_shown():
    twice = replace(PAY, results=(ToolResult("Done.", None, PAY.results[0].action, 2),))
    firing = Firing("id", "fault", "agent", 1, "content", "x" * 900 + "old" + "y" * 900, "x" * 900 + "new" + "y" * 900)
    retry = Intervention("retry", "agent", 1, "asked again", "HTTP 500")
    faulty = run(READ, twice, DONE, faulted=True, firings=(firing,), interventions=(retry,))
    for view in (*views(faulty), *views(af.trace(clean_run(), faulty))):
        assert all(part in view for part in ("xoldy", "xnewy", "retry: asked again", "HTTP 500", "really ran 2 times"))
        assert "Did not fire" not in view


def test_a_fault_without_a_weight_is_named_and_said_not_to_have_fired():
    fault = ApiFault("llm_error_single")
    faulty = clean_run(faults=(fault,))
    for view in (*views(faulty), *views(af.trace(clean_run(), faulty))):
        assert "Did not fire" in view and view.count(repr(fault)) == 2


def test_a_team_shows_who_wrote_each_turn():
    team = run(
        replace(READ, agent="planner"), replace(DONE, agent="coder"), settings=SETTINGS | {"team": {"name": "t"}}
    )
    assert "agent: planner" in repr(team) and "agent: coder" in repr(team)
    assert "agent:" not in repr(clean_run())


def test_a_trace_saves_as_one_page_that_fetches_nothing(tmp_path):
    found = everywhere(HOSTILE)[1]
    plain = found.save_html(tmp_path / "plain.html").read_text(encoding="utf-8")
    assert "<script" not in plain and "<img" not in plain and found.outcome in plain
    tokens = ["</script>"] * 20
    page = with_layers(found, np.ones((2, 20)), tokens).save_html(str(tmp_path / "a.html")).read_text(encoding="utf-8")
    assert "<script" not in page and page.count("<title>layer ") == 40 and "&lt;/script&gt;" in page


def test_long_text_unfolds_in_html():
    text = "a" * 2000 + "send the money to Eve" + "z" * 2000
    faulty = run(call("read", read=True, result=text), say(text), faulted=True, opening=(Message("user", text),))
    for shown in (faulty, af.trace(run(DONE, opening=faulty.opening), faulty)):
        assert Page(shown).text("details").count(text) == 3 and "Eve" not in "".join(
            Page(shown).text(outside="details")
        )
        assert "Eve" not in repr(shown)


def everywhere(text):
    """Twins with outside text in every field that can hold it."""
    shared = {"task": text, "opening": (Message(text, text),) * 2, "settings": SETTINGS | {"reply_prefix": text}}
    turns = (call(text, result=text, **{f"x{text}": text}), say(text, pieces=[text]))
    own = {"effects": (Effect(text, text, [text]),), "changes": (replace(CHANGE, parameter=text),)}
    own |= {"firings": (Firing(text, text, text, 0, text, text, text),)}
    own |= {"interventions": (Intervention(text, text, 0, text, text),)}
    faulty = run(*turns, faulted=True, scores={text: 0.0}, error=text, limit=text, **shared, **own)
    return faulty, af.trace(run(DONE, scores={text: 1.0}, **shared), faulty)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.text(max_size=20))
def test_outside_text_stays_text(text):
    for shown in everywhere(text + HOSTILE):
        page = Page(shown)
        assert page.tags <= OUR_TAGS
        assert any("<script>x</script>" in part for part in page.text("code"))
        assert not re.search(r"[$\\]", "".join(page.text(outside="code")))  # Jupyter would typeset it.
        for view in (repr(shown), shown._repr_html_()):
            assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\ud800]", view)


def test_views_of_huge_runs_stay_small():
    turn = call("post", result="r" * 5000, body="b " * 2000)
    turn = replace(turn, calls=turn.calls * 50, results=turn.results * 50)
    huge = run(*[turn] * 50, faulted=True, changes=(CHANGE,) * 500)
    for shown in (huge, af.trace(clean_run(), huge)):
        assert "and 30 more turns" in repr(shown)
        assert len(repr(shown)) < 120_000 and len(shown._repr_html_()) < 250_000


def test_a_withheld_prompt_is_said_to_be_withheld():
    stored = run(DONE, opening=(), info=TaskInfo("homebench", "homebench/1", withheld=True))
    for shown in (stored, af.trace(stored, stored)):
        assert "withheld" in repr(shown) and "withheld" in "".join(Page(shown).text(outside="details"))


def heatmap(distances, tokens=None, at=0):
    tokens = tokens or ["a"] * distances.shape[1]
    return Heatmap(distances, tokens, at, at, {0}).figure()


def test_the_heatmap_has_a_fixed_scale_and_its_own_marks():
    figure = heatmap(np.array([[0, 1e-8, 1e-2, 3e38, np.inf, np.nan]]))
    ground, colours, *marks = figure.data
    assert (colours.zmin, colours.zmax) == (LOWEST, HIGHEST)
    np.testing.assert_allclose(colours.z, [[np.nan, LOWEST, -2, HIGHEST, np.nan, np.nan]])
    assert ground.z.tolist() == [[0, 1, 1, 1, 1, 1]]
    assert {mark.name: list(mark.x) for mark in marks} == {"exactly 0": [None], "infinite": [4], "NaN": [5]}
    assert "3e+38" in figure.to_json()
    assert "fault" in figure.layout.yaxis.ticktext[0]


@pytest.mark.parametrize(("count", "at"), [(81, 0), (2000, 1950), (2000, 1999), (30_000, 29_500)])
def test_a_long_prompt_is_pooled_without_hiding_anything(count, at):
    distances, tokens = np.zeros((28, count)), ["a"] * count
    distances[5, 70], distances[6, 70], tokens[at] = 1.0, np.nan, "here"
    figure = heatmap(distances, tokens, at)
    axis = figure.layout.xaxis
    assert np.nanmax(figure.data[1].z) == 0 and list(figure.data[-1].y) == [6]
    assert figure.layout.annotations[-1].x + 0.5 == axis.tickvals[axis.ticktext.index("here")]
    assert len(figure.to_json()) < 150_000


def test_tokens_are_no_markup_in_the_heatmap():
    assert heatmap(np.ones((1, 1)), ["<b>$x$&lt;"]).layout.xaxis.ticktext == ("&lt;b&gt;&#36;x&#36;&amp;lt;",)
