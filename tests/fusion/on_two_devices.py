"""Run with two devices: sharded arrays give the same values without an all-gather."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fnlib.fusion import boundary, fuse
from fnlib.layers import resize


def apply_gate(x, w):
    x = x * jnp.sin(w) * jnp.cos(jnp.arange(64.0))
    return jnp.concatenate([-x[..., 32:], x[..., :32]], -1).reshape(len(x), -1)


def shrink(x, w):
    return resize(boundary(x * w), (8, 8), mode="bicubic", antialias=True)


def shrink_gradient(x, w):
    return jax.vjp(lambda x: shrink(x, w), x)[1](shrink(x, w))[0]


rng = np.random.default_rng(0)
x, w = rng.random((4, 2, 80, 64), np.float32), rng.random(64, np.float32)
cases = [(apply_gate, fuse), (apply_gate, fuse(rewrites="forced")), (shrink_gradient, jax.jit)]
for fn, compiler in cases:
    expected = jax.jit(fn)(x, w)
    for kind in (AxisType.Auto, AxisType.Explicit, AxisType.Manual):
        manual = kind == AxisType.Manual
        mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto if manual else kind,))
        rows = NamedSharding(mesh, P("data"))
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
        args = jax.device_put(x, rows), w
        compiled = compiler(mapped if manual else fn).lower(*args).compile()
        result = compiled(*args)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
        assert result.sharding.is_equivalent_to(rows, result.ndim), (fn, kind)
        assert "all-gather" not in compiled.as_text(), (fn, kind)

rows = NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,)), P("data"))
x = jax.device_put(rng.random((1024, 64), np.float32), rows)
text = (
    fuse(lambda x: jnp.where(x > 0.5, x, 0).sum(0), rewrites="forced").lower(x).compile().as_text()
)
assert text.count(" all-reduce(") == 1
assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))
