"""One of two processes of a job. Its arguments are its index and the coordinator's port."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fnlib.chunking import ChunkSizeTuner, Sum, chunk
from fnlib.tuning import Choice, Tuner, _memory

jax.config.update("jax_disable_most_optimizations", True)
index, port = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
# The two hosts differ in memory, so independently they would select different sizes.
_memory._query_device_memory = lambda device: (2**21 * 16**index,) * 2

local_tuner = Tuner()
first = local_tuner.choose("key", lambda: Choice(64 + index, "", 1000))
tighter = local_tuner.choose(
    "key", lambda: Choice(4 + index, "", 50), lambda choice: choice.memory < 100
)
assert tighter.memory == 50


def attend_and_sum(q, k):
    rows = jax.nn.softmax(q @ k.T) @ k
    return rows, rows.sum(0)


q, k = np.random.default_rng(0).standard_normal((2, 1024, 4), np.float32)
local_rows = slice(512 * index, 512 * (index + 1))
sharding = NamedSharding(jax.make_mesh((2,), ("host",)), PartitionSpec("host"))
tuner = ChunkSizeTuner()
rows, total = chunk(attend_and_sum, (0, None), (0, Sum), tuner=tuner)(
    jax.make_array_from_process_local_data(sharding, q[local_rows]), k
)
expected = jax.jit(attend_and_sum)(q, k)
np.testing.assert_allclose(rows.addressable_data(0), expected[0][local_rows], atol=1e-4)
np.testing.assert_allclose(total.addressable_data(0), expected[1], atol=1e-2)
print("sizes", [choice.value for choice in (first, tighter, *tuner.choices)])
