"""`chunk_layer` matches the layer on the unchunked batch."""

import collections
import math

import pytest
import torch
from fnlib_torch import chunk_layer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

Pair = collections.namedtuple("Pair", "left right")


@st.composite
def draw_strided_tensor(draw, batch, broadcast):
    """A tensor with one more axis than the batch, whose axes lie in memory in any order."""
    shape = [1 if broadcast and draw(st.booleans()) else n for n in batch] + [2]
    order = draw(st.permutations(range(len(shape))))
    values = torch.arange(float(math.prod(shape))).view(shape)
    return torch.empty_permuted(shape, order).copy_(values)


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.integers(1, 30), st.booleans())
def test_result_matches_unchunked_for_any_batch_and_layout(data, batch, size, low_mem):
    x, bias = (
        data.draw(draw_strided_tensor(batch, False)),
        data.draw(draw_strided_tensor(batch, True)),
    )
    out = data.draw(st.none() | st.just(x) | draw_strided_tensor(batch, False))
    add, lengths = data.draw(st.booleans()), []
    expected = 3 * x + bias + (out if add and out is not None else 0)

    def layer(x, bias):
        lengths.append(len(x))
        return 3 * x + bias

    result = chunk_layer(layer, {"x": x, "bias": bias}, size, len(batch), low_mem, out, add)
    assert_close(result, expected)
    assert out is None or result is out
    full_chunk_count, remainder = divmod(math.prod(batch), size)
    assert lengths == [size] * full_chunk_count + [remainder] * (
        remainder > 0 or full_chunk_count == 0
    )


@pytest.mark.parametrize("create_out", [None, torch.zeros])
def test_gradients_match_unchunked(create_out, device):
    linear = torch.nn.Linear(3, 2, device=device)
    x = torch.rand(2, 5, 3, device=device, requires_grad=True)
    bias = torch.nn.Parameter(torch.rand(2, 1, 2, device=device))

    def layer(x, bias):
        return linear(x) * bias

    out = create_out and create_out(2, 5, 2, device=device)
    results = chunk_layer(layer, {"x": x, "bias": bias}, 3, 2, _out=out), layer(x, bias)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum(), (x, bias, linear.weight)) for y in results))


def test_layer_may_modify_input_under_autograd():
    x = torch.ones(4, requires_grad=True)
    chunk_layer(lambda x: x.mul_(3), {"x": x * 1}, 2, 1).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_inputs_and_results_may_be_any_pytree():
    def layer(pair, extras, mask, scale):
        assert mask is None
        y = pair.left * scale + pair.right[0] + extras["shift"]
        return [Pair(y, None), {"b": y + 1, "a": (y.sum(-1),)}]

    x = torch.rand(2, 3, 4)
    inputs = {"pair": Pair(x, [x]), "extras": {"shift": torch.tensor(1)}, "mask": None, "scale": 2}
    result = chunk_layer(layer, inputs, 4, 2)
    assert_close(result, layer(**inputs))
    assert isinstance(result[0], Pair) and list(result[1]) == ["b", "a"]


def test_partially_broadcast_input_is_not_copied():
    x, bias, copied = torch.rand(2, 9, 1), torch.rand(2, 1, 100), []

    def layer(x, bias, original=bias):
        if bias.untyped_storage().data_ptr() != original.data_ptr():
            copied.append(len(bias))
        return x + bias

    assert_close(chunk_layer(layer, {"x": x, "bias": bias}, 2, 2), x + bias)
    assert copied == [2]  # The chunk that spans both examples


def test_out_may_overlap_inputs():
    x = torch.rand(4, 4)
    expected = x + x.t() + x[:1]
    inputs = {"a": x, "b": x.t(), "c": x[:1]}
    assert_close(chunk_layer(lambda a, b, c: a + b + c, inputs, 1, 1, _out=x), expected)

    inner = torch.arange(64.0).view(4, 4, 4)[:, :3, :3]
    expected = inner.mT.clone()
    assert_close(chunk_layer(lambda x: x.mT, {"x": inner}, 2, 1, _out=inner), expected)
    line = torch.arange(7.0).numpy()
    early, late = torch.from_numpy(line[:-1]), torch.from_numpy(line[1:])
    assert_close(chunk_layer(lambda x: x * 2, {"x": early}, 2, 1, _out=late), 2 * torch.arange(6.0))

    before, old = x.clone(), torch.empty(4, 4)
    chunk_layer(lambda x: (x + 1, x), {"x": x}, 3, 1, _out=(x, old))
    assert_close((x, old), (before + 1, before))


@pytest.mark.parametrize(
    ("inputs", "size", "keywords", "message"),
    [
        ({}, 1, {}, "at least one input"),
        ({"x": torch.ones(4, 2)}, 0, {}, "chunk_size"),
        ({"x": torch.ones(4)}, 1, {}, "no_batch_dims must be .* got 2"),
        ({"x": torch.ones(4, 2), "y": torch.ones(3, 2)}, 1, {}, "do not broadcast"),
        ({"x": torch.ones(4, 2)}, 1, {"_out": torch.ones(8)}, "_out must start with"),
        ({"x": torch.ones(4, 2)}, 3, {}, "must return 3 rows"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(inputs, size, keywords, message):
    with pytest.raises(ValueError, match=message):
        chunk_layer(lambda x: x[:2], inputs, size, 2, **keywords)
