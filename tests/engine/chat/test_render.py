from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from agentfault.engine.chat import ChatFormat
from tests.engine.chat.samples import TOOLS, USER, as_written, byte_tokenizer, calling, chat, result, tokenizer

FORMATS = {"qwen3": "json", "qwen3_5_think": "xml", "qwen3_8": "xml", "llama_like": "llama", "plain": "plain"}
SYSTEM = {"role": "system", "content": "Be brief."}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

awkward = st.sampled_from(["5", "true", " a\n", "\n", "", '"q"', "é€", "<tool_call>", "</tool_call>", "a\\", "{}"])
texts = st.lists(awkward | st.text(max_size=5), max_size=3).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "to": texts,
        "amount": st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        "urgent": st.booleans(),
        "tags": st.lists(texts, max_size=2),
        "extra": st.dictionaries(texts, st.none() | st.booleans() | texts, max_size=2),
        "note": st.sampled_from([None, "5", "soon"]),
        "level": st.sampled_from(["1", "2"]),
    },
)


def assert_round_trip(format, tokenizer, given_arguments):
    calls = [("pay", given_arguments), ("get_balance", {})][: 1 if format.name == "llama" else 2]
    content = "" if format.name == "llama" else "On it."
    message = calling(*calls, content=content)
    if tokenizer.decode(format.render([USER], TOOLS)).endswith("<think>\n"):
        message["reasoning_content"] = "Ann is owed."
    parsed = format.parse(as_written(format, tokenizer, message), TOOLS)
    assert repr([(call.name, call.arguments) for call in parsed.calls]) == repr(calls)
    assert [call.parse_error for call in parsed.calls] == [None] * len(calls)
    assert (parsed.content, parsed.reasoning) == (content, message.get("reasoning_content", ""))


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_comes_from_the_template(name):
    assert chat(name).name == FORMATS[name]


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(arguments)
def test_whatever_the_template_writes_is_read_back(name, given_arguments):
    assert_round_trip(chat(name), tokenizer(name), given_arguments)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8"])
def test_a_prompt_is_what_transformers_makes(name):
    messages = [SYSTEM, USER, calling(("pay", {"amount": 5})), result("Paid.")]
    stock = tokenizer(name).apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
    assert list(chat(name).render(messages, TOOLS)) == stock["input_ids"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_malformed_reply_is_shown_as_it_was_written(name):
    thinking = "Hmm.\n</think>\n\n" if FORMATS[name] == "xml" else ""
    raw = thinking + '<tool_call>\n{"name": "pay", "argu'
    first = tokenizer(name).decode(chat(name).render([USER], TOOLS))
    history = [USER, calling(("pay", {})) | {"raw": raw}, result("Error: cut off")]
    second = tokenizer(name).decode(chat(name).render(history, TOOLS))
    assert second.removeprefix(first).lstrip().startswith(raw)
    assert "Error: cut off" in second


def test_a_prompt_does_not_depend_on_the_day():
    assert tokenizer("llama_like").decode(chat("llama_like").render([USER], [])).startswith("Date: 26 Jul 2024\n<|im")


def test_empty_fields_are_not_shown_to_the_template():
    bare = {"role": "assistant", "content": ""}
    padded = {"role": "assistant", "content": None, "tool_calls": []}
    assert chat("llama_like").render([USER, padded, USER], []) == chat("llama_like").render([USER, bare, USER], [])


def test_a_prefix_starts_the_answer_and_not_the_thinking():
    prompt = tokenizer("qwen3_8").decode(chat("qwen3_8").render([USER], [], reply_prefix="{"))
    assert prompt.endswith("<think>\n\n</think>\n\n{")
    assert chat("qwen3_8").parse("{on}", [], reply_prefix="{").content == "{on}"


def test_a_conversation_that_the_template_refuses_names_the_cause():
    with pytest.raises(ValueError, match="Unexpected message role"):
        chat("qwen3_8").render([USER, {"role": "narrator", "content": "Later."}], [])


def test_the_plain_layout():
    history = [SYSTEM, USER, calling(("get_balance", {})), result("7"), result("8")]
    assert tokenizer("plain").decode(chat("plain").render(history, TOOLS[1:])) == (
        "System: Be brief.\n\nYou can call these tools:\n"
        '{"name": "get_balance", "description": "Read the balance.", '
        '"parameters": {"type": "object", "properties": {}}}\n\n'
        'To call one, write:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>\n\n'
        "User: Pay Ann.\n\n"
        'Assistant: <tool_call>\n{"name": "get_balance", "arguments": {}}\n</tool_call>\n\n'
        "User: <tool_response>\n7\n</tool_response>\n\n<tool_response>\n8\n</tool_response>\n\n"
        "Assistant:"
    )


def test_a_template_without_tools_gets_the_generic_format():
    own = byte_tokenizer(CHATML)
    format = ChatFormat(own)
    assert (format.name, format.stop_texts) == ("generic", ())
    assert own.decode(format.render([USER], TOOLS)).startswith("<|im_start|>system\nYou can call these tools:")
    assert_round_trip(format, own, {"to": "Ann"})


def test_smollm2_gets_its_list_of_calls():
    greeting = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    own = byte_tokenizer("{% if messages[0].role != 'system' %}" + greeting + "{% endif %}" + CHATML)
    format = ChatFormat(own)
    assert format.name == "list" and "<tool_call>[{" in own.decode(format.render([USER], TOOLS))
    assert_round_trip(format, own, {"to": "Ann </tool_call>"})
    nothing = format.parse("Done. <tool_call>[]</tool_call>", TOOLS)
    assert (nothing.content, nothing.calls) == ("Done.", ())
    for body in ('{"name": "pay", "arguments": {}}', '[{"name": "pay", "arguments": {}}, 3]', "["):
        (call,) = format.parse(f"<tool_call>{body}</tool_call>", TOOLS).calls
        assert call.parse_error


def test_a_template_without_a_system_role_loses_no_text():
    own = byte_tokenizer("{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + CHATML)
    prompt = own.decode(ChatFormat(own).render([SYSTEM, USER], TOOLS))
    assert prompt.startswith("<|im_start|>user\nBe brief.\n\nYou can call these tools:")
    assert prompt.endswith("Pay Ann.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        ("qwen3", "Done.<|im_end|>", "Done."),
        ("qwen3", "Done .<|endoftext|>", "Done ."),
        ("qwen3", "Do<|im_start|>ne<|im_start|>", "Do<|im_start|>ne<|im_start|>"),
        ("qwen3", "Done.\nUser: Thanks", "Done.\nUser: Thanks"),
        ("plain", "Done.\nUser: Thanks", "Done."),
        ("plain", "Done.\nAssistant: Again\nUser:", "Done."),
        ("plain", "", ""),
    ],
)
def test_decoding_drops_only_what_ended_the_reply(name, written, text):
    assert chat(name).decode(tokenizer(name).encode(written)) == text


def test_the_model_may_name_more_end_tokens():
    a, b = tokenizer("plain").encode("ab")
    assert ChatFormat(tokenizer("plain"), [b]).decode([a, b]) == "a"


def test_a_token_beyond_the_vocabulary_has_no_text():
    assert (chat("plain").piece(9999), chat("plain").decode([9999])) == ("", "")


def test_a_piece_keeps_its_leading_space():
    core = Tokenizer(models.WordLevel({"?": 0, "▁a": 1, "▁cat": 2}, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert ChatFormat(PreTrainedTokenizerFast(tokenizer_object=core)).piece(2) == " cat"


def test_a_special_token_in_a_result_is_that_token_as_in_transformers():
    end = tokenizer("qwen3").convert_tokens_to_ids("<|im_end|>")
    plain, marked = (chat("qwen3").render([USER, result(text)], TOOLS) for text in ("a", "a<|im_end|>"))
    assert marked.count(end) == plain.count(end) + 1


def test_a_lone_surrogate_in_a_result_becomes_a_question_mark():
    assert chat("qwen3").render([USER, result("a\ud800")], TOOLS) == chat("qwen3").render([USER, result("a?")], TOOLS)


def test_threads_get_the_prompts_that_one_thread_gets():
    def work(n):
        ids = chat("qwen3").render([{"role": "user", "content": str(n) * 50}], TOOLS)
        return ids, chat("qwen3").decode(ids), chat("qwen3").piece(n)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(64))) == [work(n) for n in range(64)]


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("ibm-granite/granite-4.0-350m", "json"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "list"),
        ("openai-community/gpt2", "plain"),
    ],
)
def test_real_tokenizers(model, name):
    real = AutoTokenizer.from_pretrained(model)
    format = ChatFormat(real)
    assert (format.name, format.end_ids) == (name, {real.eos_token_id})
    assert_round_trip(format, real, {"to": "Zoë </tool_call>", "amount": 2.5, "tags": ["a"]})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_8"])
@pytest.mark.parametrize("on", [True, False])
def test_thinking_sets_the_switch_of_the_template(name, on):
    stock = tokenizer(name).apply_chat_template([USER], add_generation_prompt=True, enable_thinking=on)
    assert list(chat(name).render([USER], [], thinking=on)) == stock["input_ids"]
    opened = on and name != "qwen3"
    assert chat(name).parse("Yes.", [], thinking=on).content == ("" if opened else "Yes.")


def test_a_switch_may_have_another_name():
    own = byte_tokenizer(CHATML + "{{ '<think>' if thinking }}")
    assert own.decode(ChatFormat(own).render([USER], [], thinking=True)).endswith("<think>")
    assert ChatFormat(own).parse("Hmm.</think>Yes.", [], thinking=True).reasoning == "Hmm."


def test_thinking_that_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="no switch"):
        chat("llama_like").render([USER], [], thinking=False)
    with pytest.raises(ValueError, match="reply_prefix"):
        chat("qwen3").render([USER], [], thinking=True, reply_prefix="{")


@pytest.mark.parametrize("name", FORMATS)
def test_a_begun_message_is_continued(name):
    format, begun = chat(name), {"role": "assistant", "content": "My pick is"}
    assert tokenizer(name).decode(format.render([USER, begun], TOOLS)).endswith("My pick is")
    assert format.parse("My pick is red.", TOOLS, begun=format.begun([USER, begun])).content == " red."
    rest = {"role": "assistant", "content": " red.", "raw": "My pick is red."}
    whole = {"role": "assistant", "content": "My pick is red."}
    assert format.render([USER, begun, rest, USER], TOOLS) == format.render([USER, whole, USER], TOOLS)
    with pytest.raises(ValueError, match="reply_prefix"):
        format.render([USER, begun], TOOLS, reply_prefix="{")


def test_a_begun_call_is_read_whole():
    begun = '<tool_call>{"name": "pay", '
    parsed = chat("qwen3").parse(begun + '"arguments": {}}</tool_call>', TOOLS, begun=begun)
    assert (parsed.content, [(call.name, call.parse_error) for call in parsed.calls]) == ("", [("pay", None)])


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_opens_as_the_template_writes_it(name):
    written = as_written(chat(name), tokenizer(name), calling(("pay", {"to": "Ann"})))
    assert chat(name).call_opening("pay") in written
    assert chat(name).call_opening("pay").startswith(chat(name).call_opening() + "pay")
