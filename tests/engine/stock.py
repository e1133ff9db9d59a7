"""The reference: stock transformers with eager attention, and a weight edited by hand."""

from contextlib import contextmanager

import torch

INTEGERS = {2: torch.int16, 4: torch.int32}


@contextmanager
def edited(module, name, index, bits):
    """Flips bits of one weight, without our code."""
    weights = module.get_parameter(name).data
    stored = weights.view(INTEGERS[weights.element_size()])
    flips = torch.tensor(sum(1 << bit for bit in bits)).to(stored.dtype)
    stored[index] ^= flips
    try:
        yield
    finally:
        stored[index] ^= flips


def generate(module, prompt, max_tokens):
    """The greedy tokens, the first position whose logits are not finite, and the logits."""
    module.set_attn_implementation("eager")
    ids = torch.tensor([prompt])
    out = module.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    nonfinite_at = next((at for at, logits in enumerate(out.logits) if not logits.isfinite().all()), None)
    return tuple(out.sequences[0, len(prompt) :].tolist()), nonfinite_at, torch.cat(out.logits)
