"""Live `JaxFunction`s by name. A traced graph can hold a string, but no Python object."""

import weakref
from typing import Any

FUNCTIONS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
