"""A loaded model: the transformers module, its chat format and its engine."""

import bisect
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from agentfault.engine.architectures import context_length, decoder_blocks
from agentfault.engine.chat import ChatFormat
from agentfault.engine.history import SimulatedCache, Timeline, timeline_of
from agentfault.engine.identity import ARITHMETIC, hooks, machine, state
from agentfault.engine.overflow import NonFinite
from agentfault.engine.requests import Request
from agentfault.engine.scheduler import Engine
from agentfault.faults.base import Fault
from agentfault.faults.resolving import resolve
from agentfault.records import Turn

_NOT_ITS_OWN = ", which is agentfault's and not the model's own"
_NOT_SAMPLING = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|max_(length|new_tokens)|(_|output_|return_).*|.*(cache|compile|version).*"
)
_NEUTRAL_AT_1 = re.compile(r".*(_penalty|_p)|num_.*")


class Model:
    """What `load_model()` returns. It prints its formats, kernels, shortcuts and call format.

    Attributes:
        module: The transformers model. A weight, hook or submodule that you change there reaches the next run, with
            new `numerics()`. A replaced `forward` method is refused.
        tokenizer: Its tokenizer.
        name: Its Hub id, or its folder's name.
        revision: Its commit on the Hub.
        storage: The format whose bits flip.
        context: The most tokens of a prompt and its reply.

    Example:
        ```python
        model.storage, model.dtype, model.shortcuts, model.numerics()
        ```
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        *,
        name: str,
        revision: str,
        storage: str,
        memory: int,
        source: dict[str, Any] | None,
    ) -> None:
        self.module, self.tokenizer = module, tokenizer
        self.name, self.revision, self.storage, self.source = name, revision, storage, source
        self.context = context_length(module)
        end_tokens = module.generation_config.eos_token_id
        self.chat = ChatFormat(tokenizer, end_tokens if isinstance(end_tokens, list) else [end_tokens])
        self._new_engine = partial(Engine, module, partial(_ends, self.chat), memory)
        self._lock = threading.Lock()
        self.engine = self._new_engine()

    @property
    def dtype(self) -> str:
        """The format of the arithmetic."""
        return str(self.module.dtype).removeprefix("torch.")

    @property
    def shortcuts(self) -> tuple[str, ...]:
        """The engine's shortcuts that are exact for this model on this machine."""
        return self.engine.setup.shortcuts

    def numerics(self) -> dict[str, str]:
        """All that must match for a run to repeat bit for bit. A module edited by hand gets a new engine here."""
        with self._lock:
            if self.engine.call(partial(state, self.module)) != self.engine.state:
                self.engine = self._new_engine()
            engine = self.engine
        hooked = ", ".join(f"{getattr(f, '__name__', type(f).__name__)} on {name}" for name, f in hooks(self.module))
        return {
            "model": self.name,
            "revision": self.revision,
            "storage": self.storage,
            "dtype": self.dtype,
            "weights": engine.state[0],
            **({"hooks": hooked} if hooked else {}),
            **machine(self.module),
            "arithmetic": ARITHMETIC,
            "kernels": engine.setup.kernels,
            "shortcuts": ", ".join(self.shortcuts) or f"none, since {engine.setup.why_none}",
            "probe": engine.setup.probe,
            **({"calls": "generic"} if self.chat.name == "generic" else {}),
        }

    def layer_distances(
        self, token_ids: Sequence[int], faults: Iterable[Fault], *, turns: Sequence[Turn] = ()
    ) -> np.ndarray:
        """How far each block's output is from the clean model's, relative to its length, as [layers, tokens].

        `turns` are a run's turns up to the one whose prompt and reply are `token_ids`. They say which faults had
        reached each position. Without them, the tokens are the prompt of a first turn.
        """
        tokens, runner = list(token_ids), self.engine.setup.runner
        timeline = self._timeline(tokens, faults, turns)

        def measure(n: int) -> np.ndarray:
            rows = []
            for clean, faulty in zip(
                runner.block_outputs(tokens[:n], Timeline()), runner.block_outputs(tokens[:n], timeline), strict=True
            ):
                clean, faulty = clean.cpu().double(), faulty.cpu().double()
                distance = (faulty - clean).norm(dim=-1)
                rows.append(torch.where(distance == 0, 0, distance / clean.norm(dim=-1)))
            return torch.stack(rows).numpy()

        def wrecked(n: int) -> bool:
            return not all(outputs.isfinite().all() for outputs in runner.block_outputs(tokens[:n], timeline))

        def causal() -> np.ndarray:
            """The model's own code lets NaN, and experts' rounding, reach earlier positions of the same pass."""
            distances = measure(len(tokens))
            if not np.isfinite(distances).all():
                sound = bisect.bisect_left(range(1, len(tokens)), True, key=wrecked)
                distances[:, :sound] = measure(sound) if sound else 0
            distances[:, : timeline.onset] = 0
            return distances

        return self.engine.call(partial(measure, len(tokens)) if self.shortcuts else causal)

    def first_overflow(self, faults: Iterable[Fault], turns: Sequence[Turn]) -> NonFinite | None:
        """Where a value in the blocks first overflows, as the last of a run's `turns` is computed under `faults`."""
        prompt, last = turns[-1].prompt_ids, turns[-1]
        tokens = [*prompt, *last.token_ids[: -1 if last.nonfinite_at is None else last.nonfinite_at]]
        timeline = self._timeline(tokens, faults, turns)
        return self.engine.call(partial(self.engine.setup.runner.first_overflow, tokens, len(prompt), timeline))

    def _timeline(self, tokens: list[int], faults: Iterable[Fault], turns: Sequence[Turn]) -> Timeline:
        hardware = tuple(fault for fault in resolve(self.module, faults) if fault.level == "hardware")
        self.engine.check(hardware)
        self.engine.check_length(max(len(tokens) - 1, 1))
        return _timeline_after(turns, hardware) if turns else timeline_of(Request(tuple(tokens), hardware))

    def __repr__(self) -> str:
        size = sum(parameter.numel() for parameter in self.module.parameters())
        shortcuts = ", ".join(self.shortcuts) or f"none, since {self.engine.setup.why_none}"
        unused = _sampling_options(self.module.generation_config)
        return (
            f"{self.name}: {size / 1e6:,.1f}M weights in {len(decoder_blocks(self.module))} layers, "
            f"on {', '.join(sorted({str(p.device) for p in self.module.parameters()}))}\n"
            f"  formats    {self.storage} storage, {self.dtype} arithmetic\n"
            f"  kernels    {self.engine.setup.kernels}\n"
            f"  shortcuts  {shortcuts}\n"
            f"  calls      {self.chat.name} format{_NOT_ITS_OWN * (self.chat.name in ('generic', 'plain'))}"
        ) + (f"\n  not in use by default, of the checkpoint's options: {unused}" if unused else "")


def _sampling_options(generation_config: Any) -> str:
    """The options that make stock `generate` choose other tokens than the likeliest."""
    return ", ".join(
        f"{name}={value!r:.40}"
        for name, value in generation_config.to_diff_dict().items()
        if value and not _NOT_SAMPLING.fullmatch(name) and not (value == 1 and _NEUTRAL_AT_1.fullmatch(name))
    )


def _timeline_after(turns: Sequence[Turn], faults: tuple[Fault, ...]) -> Timeline:
    """How the last of these turns would have been computed under `faults`."""
    cache, spoken = SimulatedCache(), Counter[str]()
    for turn in turns:
        reaching = tuple(fault for fault in faults if fault.agent in (None, turn.agent))
        request = cache.prepare(turn.agent, Request(turn.prompt_ids, reaching, turn=spoken[turn.agent]))
        cache.note(turn.agent, request, turn.token_ids)
        spoken[turn.agent] += 1
    return Timeline(cache.pasts[turns[-1].agent].stretches)


def _ends(chat: ChatFormat, written: list[int]) -> bool:
    if written[-1] in chat.end_ids:
        return True
    return any(stop in "".join(map(chat.piece, written[-len(stop) :])) for stop in chat.stop_texts)
