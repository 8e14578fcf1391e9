"""Notes Python objects as they are now, to tell quickly whether any has changed since."""

import re
from collections.abc import Sequence
from itertools import chain

from torch import nn

from torchnn.core.extension import _C

# Half of the dicts in a module or an optimizer need no comparing. Those of `state_dict` hooks and
# `defaults` do not affect a step, and a hook's flags change only along with the dict of hooks.
_IDLE = re.compile("state_dict|with_kwargs|always_called|defaults")


class Snapshot:
    """Everything is compared by identity, and kept alive so that no identity is reused."""

    def __init__(self) -> None:
        self.contents: list[tuple[object, ...]] = []
        self.members: list[tuple[object, str, object]] = []
        self.classes: set[type] = set()

    def holds(self) -> bool:
        return _C.is_unchanged(self.contents, self.members)

    def add_contents(self, *containers: dict | Sequence[object]) -> None:
        for each in containers:
            items = chain(*dict.items(each)) if isinstance(each, dict) else each
            self.contents.append((each, *items))

    def add_members(self, owner: object, *names: str) -> None:
        """Attributes, or for a dict its items."""
        for name in names:
            value = owner[name] if isinstance(owner, dict) else getattr(owner, name)
            self.members.append((owner, name, value))

    def add_object(self, owner: object, *methods: str) -> None:
        """Its attributes, what the dicts among those hold, its class, and the class's `methods`."""
        attributes = vars(owner)
        dicts = [v for k, v in attributes.items() if isinstance(v, dict) and not _IDLE.search(k)]
        self.add_contents(attributes, *dicts)
        self.add_members(owner, "__class__")
        if type(owner) not in self.classes:
            self.classes.add(type(owner))
            self.add_members(type(owner), *methods)

    def add_modules(self, root: nn.Module) -> None:
        """Options, modes, children, hooks and which tensors they hold, but no tensor's values."""
        for module in root.modules():
            self.add_object(module, "forward")
