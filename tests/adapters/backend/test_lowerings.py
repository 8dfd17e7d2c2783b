"""A subset of the OpInfo sweep in `opinfo.py`, across the lowering modules."""

import pytest
import torch
from fnlib_torch.backend._passes.decompositions import get_decompositions
from fnlib_torch.backend.lowerings import LOWERINGS, get_overload

from tests.adapters.backend import opinfo

OP_INFOS = {info.full_name: info for info in opinfo.op_db}
# An OpInfo, a dtype, and a lowering that its samples must reach.
CASES = [
    ("softmax", "float32", "_softmax_backward_data"),
    ("nn.functional.gelu", "bfloat16", "gelu_backward"),
    ("nn.functional.conv_transpose2d", "float32", "convolution_backward"),
    ("arange", "float32", "arange.start_step"),
    ("div.floor_rounding", "float32", "div.Tensor_mode"),
    ("remainder", "int64", "remainder.Tensor"),
    ("add", "bool", "add.Tensor"),
    ("log2", "float32", "log2"),
    ("fft.irfft2", "float32", "_fft_c2r"),
    ("gather", "float32", "gather"),
    ("nn.functional.batch_norm", "float32", "native_batch_norm_backward"),
    ("nn.functional.group_norm", "float32", "native_group_norm"),
    ("nn.functional.layer_norm", "float32", "native_layer_norm_backward"),
    ("nn.functional.avg_pool2d", "float32", "avg_pool2d_backward"),
    ("nn.functional.max_pool2d", "float32", "max_pool2d_with_indices"),
    ("addmm", "float32", "addmm"),
    ("cdist", "float32", "_cdist_forward"),
    ("max.reduction_with_dim", "float32", "max.dim"),
    ("cumsum", "int64", "cumsum"),
    ("index_put", "float32", "index_put"),
    ("scatter_reduce.mean", "float32", "scatter_reduce.two"),
    ("cat", "float32", "cat"),
    ("slice_scatter", "float32", "slice_scatter"),
    ("sort", "float32", "sort.stable"),
    ("nn.functional.interpolate.bilinear", "float32", "fnlib::upsample_backward"),
]


@pytest.mark.parametrize(("name", "dtype", "lowering"), CASES)
def test_lowering_matches_eager_on_opinfo_samples(name, dtype, lowering):
    result = opinfo.check_operator(OP_INFOS[name], getattr(torch, dtype), max_samples=3)
    assert not result.failures
    assert str(get_overload(lowering)) in result.lowered_operators


def test_sweep_detects_wrong_lowering(monkeypatch):
    monkeypatch.setitem(LOWERINGS, get_overload("lgamma"), LOWERINGS[get_overload("cos")])
    assert opinfo.check_operator(OP_INFOS["lgamma"], torch.float32, max_samples=1).failures


def test_lowerings_cover_90_percent_of_core_aten():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = [op for op in map(get_overload, names) if torch.Tag.core in op.tags]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    def is_covered(op):
        is_size = op.name().startswith("aten::sym_")
        is_decomposed = op in get_decompositions() or op.has_kernel_for_dispatch_key(composite)
        return op in LOWERINGS or is_size or is_decomposed

    missing = [op for op in core if not is_covered(op)]
    assert len(missing) <= 0.1 * len(core), missing
