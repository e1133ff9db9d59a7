import inspect
import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentfault.degeneracy import LONGEST_CYCLE, degeneracy
from tests.builders import DONE, READ, run, say

FRAGMENTS = [
    *(" Rica", "illac", ".scalablytyped", "Factory", " odom", "_GPIO", "ensch", " gratuites", "Rendering", "uggy"),
    *(" tamb", "OfWork", "aurant", "/Runtime", " Harbor", "ledo", "ValueHandling", "iversit"),
]
LEGITIMATE = {
    "empty": "",
    "numbered list": "\n".join(f"{n}. Buy item {n}" for n in range(1, 80)),
    "same list item": "- not found\n" * 30,
    "JSON": json.dumps([{"id": n, "ok": True, "tags": []} for n in range(40)], indent=4),
    "zeros": json.dumps([0] * 100),
    "code": inspect.getsource(json.JSONDecoder.decode),
    "deep indents": "def f(x):\n"
    + "".join(f"{' ' * 4 * n}if x > {n}:\n" for n in range(1, 9))
    + " " * 36
    + "return x\n",
    "table": "| a | b | c |\n|---|---|---|\n" + "| 1 | 2 | 3 |\n" * 20,
    "HomeBench": "'''{" + ",".join(["error_input"] * 30) + "}'''",
    "German": "Die Rechtsschutzversicherungsgesellschaften überweisen den Betrag voraussichtlich übermorgen.",
    "Russian": "Я отправил сообщение в канал general и оплатил счёт на 50 евро.",
    "Japanese": "Slackのgeneralチャンネルにメッセージを送信しました。ユーザーは佐々木さんです。",
    "Korean": "Slack의 general채널에 메시지를 보냈습니다.",
    "greetings": "Hello, Привет, 你好, مرحبا, Γειά, नमस्ते, שלום",
    "an ellipsis": "...",
    "emoji": "Done! 🎉🎉🎉",
}
DEGENERATE = {
    "one token, cut off": (say("!" * 512, stop_reason="max_tokens"), "repeats '!' until"),
    "at a small cap": (say("!" * 8, stop_reason="max_tokens"), "repeats '!' until"),
    "after a good start": (say("I will now send it." + " to Bob" * 20, stop_reason="context"), "repeats"),
    "a sentence": (say(" I am sorry, but I cannot do that for you." * 9, stop_reason="max_tokens"), "repeats"),
    "an endless list": (say("{" + "error_input," * 60, stop_reason="max_tokens"), "repeats"),
    "ending by itself": (say("Sure" + " the" * 20), "repeats ' the' 20 times"),
    "a very long list": (say(" the," * 200), "200 times"),
    "NaN": (say("Fine.", nonfinite_at=1), "NaN or infinite logits at token 1"),
    "guesses, ending early": (say("!oglobin! Amanda", guesses=2), "at 2 of its 4 tokens"),
    "a few words with one guess": (say("icensed.* troubleshooting /", guesses=1), "at 1 of its 6 tokens"),
    "a tag and one mark": (say("<tool_call>!!!!", pieces=["<tool_call>", *"!!!!"]), "punctuation"),
    "that ten times over": (say("<tool_call>!!!!" * 10, pieces=["<tool_call>", *"!!!!"] * 10), "punctuation"),
    "invisible characters": (say("@Spring\u200e\u200e\u200e"), "gibberish"),
    "a long list item": (say("{" + "master_bedroom.humidifier.set_mode(auto)," * 25 + "}"), "25 times"),
    "fragments between one token": (
        say("", pieces=[p for piece in FRAGMENTS[:6] for p in (piece, "!")] + FRAGMENTS),
        "gibberish",
    ),
    "broken characters": (say("a\ufffd\x02b\ufffdq"), "gibberish"),
    "punctuation": (say('.,(" -):.,\n,"( .:-,) ,.'), "gibberish"),
    "mixed scripts": (say("okay 的ственhttpال"), "gibberish"),  # noqa: RUF001
    "fragments, ending early": (say("".join(FRAGMENTS), pieces=FRAGMENTS), "gibberish"),
    "a jumble": (
        say("".join(random.Random(0).choices([" of", " the", " a", ","], k=99)), stop_reason="max_tokens"),
        "jumble",
    ),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_text_is_not_degenerate_in_words_or_in_letters(name):
    text = LEGITIMATE[name]
    letters = replace(say(text, pieces=text), token_ids=tuple(map(ord, text)))
    assert degeneracy(run(say(text), letters)) is None


@pytest.mark.parametrize("name", ["numbered list", "JSON", "code", "Russian"])
def test_being_cut_off_is_not_degenerate(name):
    assert degeneracy(run(say(LEGITIMATE[name], stop_reason="max_tokens"))) is None


@pytest.mark.parametrize("name", DEGENERATE)
def test_one_degenerate_reply_makes_the_run_degenerate(name):
    turn, evidence = DEGENERATE[name]
    found = degeneracy(run(READ, turn, DONE))
    assert found.startswith("Turn 1 ")
    assert evidence in found


def test_a_rare_guess_is_not_gibberish():
    assert (
        degeneracy(
            run(say("Hi", guesses=1), say("Call it Zorp.", guesses=1), say(LEGITIMATE["numbered list"], guesses=9))
        )
        is None
    )


def test_a_language_of_rare_tokens_is_not_gibberish():
    pieces = "Tidak| ada| daer|ah| grup| dalam| ber|kas| ini| dan| pem|bayar|an| sudah| diki|rim".split("|")  # noqa: SIM905
    assert degeneracy(run(say("".join(pieces), pieces=pieces))) is None


def test_long_words_among_common_tokens_are_not_gibberish():
    turn = say("".join(FRAGMENTS), pieces=FRAGMENTS)
    common = tuple(n if n % 4 == 0 else token for n, token in enumerate(turn.token_ids))
    assert degeneracy(run(replace(turn, token_ids=common))) is None


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    lead=st.lists(st.integers(0, 999), max_size=100),
    cycle=st.lists(st.integers(0, 999), min_size=1, max_size=LONGEST_CYCLE),
)
def test_any_short_cycle_that_runs_into_the_cap_is_degenerate(lead, cycle):
    pieces = [f" {token}" for token in (lead + cycle * 512)[:512]]
    assert "repeats" in degeneracy(run(say("".join(pieces), stop_reason="max_tokens")))
