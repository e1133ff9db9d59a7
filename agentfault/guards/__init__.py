"""Guards by name, with options or of the user's own, and their place in a run."""

import json
from collections.abc import Mapping
from dataclasses import fields
from inspect import iscoroutinefunction
from typing import Any

from agentfault.errors import unknown
from agentfault.guards.checksums import WeightCheck
from agentfault.guards.protocol import Guard
from agentfault.guards.ranges import RangeCheck
from agentfault.guards.repeats import Idempotency, Retry
from agentfault.guards.storms import StormCutoff
from agentfault.middleware import Log, Middleware

BUILT_IN: dict[str, Any] = {kind.name: kind for kind in (Retry, WeightCheck, RangeCheck, StormCutoff, Idempotency)}
"""From the agent to the model. A storm is cut before its weights are checked, and they are repaired before a retry."""

MAX_GUARDS = 32


class Guards(tuple[Guard, ...]):
    """The guards of a run, the first outermost. They need torch only once they meet a model."""

    def record(self) -> list[dict[str, Any]]:
        return [guard.record() for guard in self]

    def check(self, module: Any) -> None:
        """Refuse guards that cannot serve this model. A hosted one has no module."""
        self.middleware(Log((0, "")), module)

    def middleware(self, log: Log, module: Any) -> Middleware:
        from agentfault.guards.guarding import Guarding

        return Guarding(self, log, module)


def resolve_guards(spec: object) -> Guards:
    """The user's own guards in the order given, and then the built-in ones in theirs."""
    listed = list(spec) if isinstance(spec, list | tuple | set | frozenset) else [spec]
    if len(listed) > MAX_GUARDS:
        raise ValueError(f"A run may have at most {MAX_GUARDS} guards, not {len(listed):,}.")
    guards = [_guard(item) for item in listed]
    names = [guard.name for guard in guards]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The guard {repeated[0]!r} is given more than once. Give it once, or each its own name.")
    return Guards(sorted(guards, key=lambda guard: list(BUILT_IN).index(guard.name) if guard.name in BUILT_IN else -1))


def _guard(item: object) -> Guard:
    if isinstance(item, Guard):
        return _checked(item)
    if isinstance(item, type) and issubclass(item, Guard):
        raise TypeError(f"{item.__name__} is a class. Pass a guard made from it: {item.__name__}().")
    options = {"name": item} if isinstance(item, str) else dict(item) if isinstance(item, Mapping) else {}
    if not isinstance(name := options.pop("name", None), str):
        raise TypeError(
            'A guard is a name such as "retry", a dict such as {"name": "retry", "cap": 3}, or an instance of your own '
            f"subclass of Guard, not {item!r:.200}."
        )
    if name not in BUILT_IN:
        raise unknown("guard", name, BUILT_IN)
    known = [field.name for field in fields(BUILT_IN[name])]
    if odd := [option for option in options if option not in known]:
        raise unknown(f"{name} option", odd[0], known)
    return BUILT_IN[name](**options)


def _checked(guard: Guard) -> Guard:
    kind = type(guard)
    if not (isinstance(guard.name, str) and guard.name) or BUILT_IN.get(guard.name, kind) is not kind:
        raise ValueError(f"{kind.__name__} needs a name of its own, not {guard.name!r:.200}.")
    for method in ("reply", "call"):
        if not iscoroutinefunction(getattr(guard, method)):
            raise TypeError(f"{kind.__name__}.{method} must be defined with `async def`.")
    record = guard.record()
    # A tuple would come back from the store as a list, and the study would refuse to resume.
    if json.loads(json.dumps(record, default=repr)) != record or dict(record or {}).get("name") != guard.name:
        raise TypeError(f'{kind.__name__}.record() must return a dict of JSON data whose "name" is {guard.name!r}.')
    return guard
