"""What is kept from call to call, because validating and choosing cost the host more than a launch does."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

Entry = TypeVar("Entry")


class BoundedCache(OrderedDict[Hashable, Any]):
    """The oldest entry makes way for a new one. A hit costs no more than a dictionary's."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self._adding = capacity, threading.Lock()

    def add(self, key: Hashable, entry: Entry) -> Entry:
        with self._adding:
            self[key] = entry
            if len(self) > self.capacity:
                self.popitem(last=False)
        return entry


# A call's key gives its ready program. That and the call's addresses, of which torch's allocator hands out the same
# few again and again, give launches whose arguments are all in place.
launches = BoundedCache(1 << 15)
