"""Strata that divide a pool: their shares, and draws from them."""

from collections.abc import Sequence
from itertools import combinations, count
from typing import Any

from torch import nn

from agentfault.faults.bitflip import BitFlip
from agentfault.faults.sampling import Pool
from agentfault.studies.designs import Stratum

MIN_REST_SHARE = 0.001


class Strata:
    """`declared` has what the store keeps of each stratum, and with those of `earlier` they may not overlap."""

    def __init__(self, module: nn.Module, n_bits: int, strata: Sequence[Stratum], earlier: dict[str, Any]) -> None:
        self._uniform = Pool(module, n_bits=n_bits)
        definitions = {name: {k: v for k, v in d.items() if k != "share"} for name, d in earlier.items()}
        for stratum in strata:
            definition: dict[str, Any] = {"rest": True} if stratum.rest else stratum.filters
            if definitions.setdefault(stratum.name, definition) != definition:
                raise ValueError(
                    f"The stored study's stratum {stratum.name!r} is {definitions[stratum.name]}, and this one is "
                    f"{definition}. Give it another name, or choose another `out`."
                )
        closed = [name for name in earlier if "rest" in earlier[name]]
        if closed and (added := [name for name in definitions if name not in earlier]):
            raise ValueError(
                f"Stratum {added[0]!r} overlaps the stored study's {closed[0]!r}, which is all the rest of the pool. "
                "Choose another `out`."
            )
        self._pools = {name: Pool(module, n_bits=n_bits, **d) for name, d in definitions.items() if "rest" not in d}
        self._refuse_overlap()

        sizes = {name: pool.size for name, pool in self._pools.items()}
        for name in (name for name in definitions if name not in self._pools):
            sizes[name] = self._uniform.size - sum(sizes.values())
            if sizes[name] < MIN_REST_SHARE * self._uniform.size:
                raise ValueError(
                    f"The other strata leave less than {MIN_REST_SHARE:.1%} of the pool for {name!r}. "
                    "Remove it, or describe it with filters."
                )
        self.declared = {name: {"share": sizes[name] / self._uniform.size, **d} for name, d in definitions.items()}

    def _refuse_overlap(self) -> None:
        for name, pool in self._pools.items():
            if pool.overlap(self._uniform) < pool.size:
                raise ValueError(
                    f"Stratum {name!r} has faults outside the blocks' matrices, which a uniform draw never hits, so it "
                    "cannot be weighted. Narrow its modules, or replay faults from sample_faults()."
                )
        for (name, pool), (other_name, other) in combinations(self._pools.items(), 2):
            if shared := pool.overlap(other):
                raise ValueError(
                    f"Strata {name!r} and {other_name!r} overlap in {shared:,} faults, which would count twice. "
                    'Narrow one of them. For everything outside the others, use Stratum("others", n, rest=True).'
                )

    def draw(self, name: str, *key: int | str) -> BitFlip:
        if name in self._pools:
            return self._pools[name].draw(*key)
        tries = (self._uniform.draw(*key, attempt) for attempt in count())
        return next(fault for fault in tries if not any(fault in pool for pool in self._pools.values()))
