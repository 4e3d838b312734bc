"""Hash-consing: equal expressions are one object, so `is` compares them and dicts memoise them."""

import threading
import weakref
from typing import Any, TypeVar

T = TypeVar("T")


class Interned(type):
    """A metaclass whose classes return the same instance for the same positional arguments."""

    _instances: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls: type[T], *arguments: Any) -> T:
        key = (cls, *arguments)
        with Interned._lock:
            instance: T | None = Interned._instances.get(key)
            if instance is None:
                instance = Interned._instances[key] = type.__call__(cls, *arguments)
        return instance
