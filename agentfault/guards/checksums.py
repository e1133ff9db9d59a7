"""The guard that finds a corrupted weight by checksum, repairs it and repeats the turn."""

from dataclasses import dataclass
from typing import Any

import xxhash

from agentfault.guards.protocol import Guard, ReplyStep
from agentfault.middleware import Answer


def checksum(values: Any) -> int:
    import torch  # Naming a guard, as playback does, must not need it.

    from agentfault.faults.storage import bit_sums

    if not values.is_cpu:  # Only the sums leave the device.
        values = torch.cat(bit_sums(values))
    return xxhash.xxh3_64_intdigest(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


@dataclass(frozen=True)
class WeightCheck(Guard):
    """Reads every weight after every reply. Only the checksums of the clean weights are kept from run to run."""

    name = "weight_check"
    local = True

    async def reply(self, step: ReplyStep) -> Answer:
        while True:
            answer = await step.write()
            if not (corrupted := await _corrupted(step)):
                return answer
            step.repair(corrupted)
            more = f" and {len(corrupted) - 1} more" if len(corrupted) > 1 else ""
            step.note("repaired", f"The checksum of {corrupted[0]}{more} was wrong. The turn is repeated.")


async def _corrupted(step: ReplyStep) -> list[str]:
    assert step.model
    known = step.model.memory.setdefault(WeightCheck, {})
    seen = await step.measure_weights(checksum)
    # The clean copy is read at first use, and again on a mismatch, since the user may have edited the model.
    if suspects := [name for name in seen if seen[name] != known.get(name)]:
        known |= await step.measure_weights(checksum, suspects, clean=True)
    return [name for name in suspects if seen[name] != known[name]]
