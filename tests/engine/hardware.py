"""A reference that shares no method with the engine: a float32 stock module with one real cache, a token at a time."""

import copy
import math

import torch
from transformers import DynamicCache

import agentfault as af
from agentfault.engine.architectures import decoder_blocks, watched


def flip(tensor, index, bits):
    tensor.view(torch.int32)[index] ^= torch.tensor(sum(1 << bit for bit in bits)).to(torch.int32)


class Hardware:
    """Faults are made in place when their moment comes. Between turns the cache is cropped."""

    def __init__(self, module, faults=(), clip=None, clip_first=None):
        self.module, self.faults = copy.deepcopy(module).requires_grad_(False), faults
        self.cache, self.tokens, self.worn = DynamicCache(config=module.config), [], set()
        self.bounds, self.moment, self.peaks, self.outputs = (clip_first, clip), None, [], []
        for layer, block in enumerate(decoder_blocks(self.module)):
            block.register_forward_hook(lambda _, __, out, layer=layer: self._strike(layer, out))
        for place, name in enumerate(watched(module)):
            self.module.get_submodule(name).register_forward_hook(lambda _, __, out, at=place: self._watch(at, out))

    def reply(self, turn, prompt, n_tokens):
        """The greedy reply. `peaks` then has the peaks of each position that this turn computed."""
        while self.tokens != list(prompt[:-1][: len(self.tokens)]):
            self.cache.crop(-1)
            self.tokens.pop()
            self.outputs.pop()
        self.peaks, written = [], []
        for token in prompt[len(self.tokens) : -1]:
            self._step(token, (turn, 0), strikes=False)
        while len(written) < n_tokens and written[-1:] != [256]:
            written.append(self._step([*prompt, *written][-1], (turn, len(written)), strikes=True))
        return tuple(written)

    def _step(self, token, moment, strikes):
        self.moment = moment if strikes else None
        for fault in self.faults:
            if isinstance(fault, af.BitFlip):
                wanted = (fault.start or (0, 0)) <= moment < (fault.stop or (math.inf, 0))
                if wanted != (fault in self.worn):
                    flip(self.module.get_parameter(fault.parameter).data, fault.index, fault.bits)
                    self.worn ^= {fault}
            elif isinstance(fault, af.CacheFlip) and (fault.turn, fault.token) == self.moment:
                at = fault.position if isinstance(fault.position, int) else int(fault.position * len(self.tokens))
                entries = getattr(self.cache.layers[fault.layer], f"{fault.part}s")
                flip(entries, (0, fault.index[0], at, fault.index[1]), fault.bits)
        self.peaks.append({})
        self.outputs.append([])
        logits = self.module(torch.tensor([[token]]), cache=self.cache, use_cache=True).logits
        self.tokens.append(token)
        return int(logits[0, -1].argmax())

    def _strike(self, layer, out):
        for fault in self.faults:
            if isinstance(fault, af.ActivationFlip) and (fault.layer, (fault.turn, fault.token)) == (
                layer,
                self.moment,
            ):
                flip(out, (0, 0, fault.index), fault.bits)
        self.outputs[-1].append(out[0, 0].clone())

    def _watch(self, place, out):
        self.peaks[-1][place] = float(out.abs().max())
        if bounds := self.bounds[bool(self.tokens)]:
            out[~(out.abs() <= bounds[place])] = 0
