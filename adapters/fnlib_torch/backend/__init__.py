"""`torch.compile(backend="fnlib")`: run PyTorch graphs through fnlib's fusion and XLA.

AOTAutograd produces functional graphs of core ATen operators. `_runner` selects a `Program` for the
input sizes of each call. To build one, `_placement` lowers the nodes that it can to jaxprs,
`_schedule` groups them into segments, and `_program` generates the Python code that calls the
segments and the remaining torch operators. Each segment runs in XLA or in torch, whichever is
faster.
"""

from fnlib_torch.backend._backend import compile_graph
from fnlib_torch.backend._bisect import bisect
from fnlib_torch.backend._explain import Explanation, Graph, explain
from fnlib_torch.backend._placement import Fallback

__all__ = ["Explanation", "Fallback", "Graph", "bisect", "compile_graph", "explain"]
