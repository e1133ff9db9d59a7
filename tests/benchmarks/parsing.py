"""How the time to parse a wrecked reply grows with its length: python -m tests.benchmarks.parsing"""

import time
import timeit
from functools import partial

from tests.engine.chat.samples import TOOLS, chat

UNITS = [
    "<tool_call>",
    "</tool_call>",
    '<tool_call>"',
    '<tool_call>\\"',
    "<tool_call><function=pay><parameter=to>",
    "[",
]


def seconds(name, unit, repeats):
    text = ("</think>" if name == "qwen3_8" else "") + "<tool_call>" + unit * repeats + "</tool_call>"
    return min(timeit.repeat(partial(chat(name).parse, text, TOOLS), timer=time.process_time, number=1, repeat=3))


if __name__ == "__main__":
    for name in ("qwen3", "qwen3_8"):
        for unit in UNITS:
            ratio = seconds(name, unit, 100_000) / seconds(name, unit, 10_000)
            print(f"{chat(name).name:5} {unit:42} 10 times the text takes {ratio:4.1f} times as long")
