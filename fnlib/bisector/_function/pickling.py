"""Pickle jaxprs and sharded arrays for another process that has the same JAX and devices."""

import functools
import importlib
import io
import sys
from typing import Any

import cloudpickle
import jax
import numpy as np

from fnlib.jaxprs import jax_internals

_core, _mlir, _xla_client = jax_internals.core, jax_internals.mlir, jax_internals.xla_client
# JAX compares primitives and effects by identity, so they are pickled by import path.
_SINGLETON_TYPES = (_core.Primitive, _core.Effect)


def dumps(value: Any) -> bytes:
    """Pickle `value`. Jaxprs lose their tracebacks, and must not contain custom derivatives."""
    buffer = io.BytesIO()
    _JaxPickler(buffer).dump(value)
    return buffer.getvalue()


class _JaxPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _xla_client.Traceback):
            return type(None), ()
        if isinstance(obj, _xla_client.Device):
            return _find_device, (obj.platform, obj.id)
        if isinstance(obj, _SINGLETON_TYPES) and id(obj) in self._import_paths:
            return _import_attribute, self._import_paths[id(obj)]
        if isinstance(obj, _core.Primitive):
            return _reduce_primitive(obj)
        if isinstance(obj, _core.JaxprEqnContext):
            names = (name for name in obj.__slots__ if name != "__weakref__" and hasattr(obj, name))
            return _create_equation_context, ({name: getattr(obj, name) for name in names},)
        if isinstance(obj, jax_internals.literals.TypedNdArray):
            return jax_internals.literals.TypedNdArray, (np.asarray(obj), obj.aval)
        if isinstance(obj, _xla_client.ArrayImpl) and obj.committed:
            return jax.device_put, (np.asarray(obj), obj.sharding)
        return super().reducer_override(obj)

    @functools.cached_property
    def _import_paths(self) -> dict[int, tuple[str, str]]:
        """The module and attribute name of each importable singleton, by its `id`."""
        return {
            id(value): (module_name, name)
            for module_name, module in reversed(list(sys.modules.items()))
            if module_name != "__main__" and _is_importable(module_name.partition(".")[0])
            for name, value in list(getattr(module, "__dict__", {}).items())
            if issubclass(type(value), _SINGLETON_TYPES)
        }


@functools.cache
def _is_importable(top_level_name: str) -> bool:
    """Return False for a module that was loaded from a file path, which `import` cannot find."""
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(top_level_name, None) for finder in finders)


def _find_device(platform: str, device_id: int) -> Any:
    return next(device for device in jax.devices(platform) if device.id == device_id)


def _create_equation_context(fields: dict[str, Any]) -> Any:
    context = object.__new__(_core.JaxprEqnContext)
    for name, value in fields.items():
        object.__setattr__(context, name, value)
    return context


def _import_attribute(module_name: str, name: str) -> Any:
    return getattr(importlib.import_module(module_name), name)


def _reduce_primitive(primitive: Any) -> tuple[Any, ...]:
    """Pickle a primitive that cannot be imported by value, together with its lowering rules."""
    tables = {None: _mlir._lowerings, **_mlir._platform_specific_lowerings}
    rules = {platform: table[primitive] for platform, table in tables.items() if primitive in table}
    state = (vars(primitive), rules)
    return type(primitive), (primitive.name,), state, None, None, _restore_primitive


def _restore_primitive(primitive: Any, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
    attributes, rules = state
    vars(primitive).update(attributes)
    for platform, entry in rules.items():
        _mlir.register_lowering(primitive, entry.rule, platform=platform, inline=entry.inline)
