"""Hash-consing: equal expressions are one object, so `is` compares them and dicts memoise them."""

import threading
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_instances: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Interned(type):
    """A metaclass whose classes return the same instance for the same positional arguments.

    An instance keeps those as `arguments`.
    """

    def __call__(cls: type[T], *arguments: Any) -> T:
        key = (cls, *arguments)
        with _lock:
            instance: T | None = _instances.get(key)
            if instance is None:
                instance = _instances[key] = type.__call__(cls, *arguments)
                vars(instance)["arguments"] = arguments
        return instance
