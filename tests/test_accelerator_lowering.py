"""Every public function of chunking, layers and fusion lowers for GPUs and TPUs."""

import jax
import jax.numpy as jnp
import pytest

from fnlib import chunking, fusion, layers
from fnlib.tuning import current_platform, platforms
from tests.layers.reference import (
    LAYER_NAMES,
    PAIR,
    SMALL,
    create_diffusion_example,
    create_example,
    create_layer,
    draw_normal,
)

X = draw_normal(512, 8)


def attend(q, k):
    return jax.nn.softmax(q @ k.T) @ k


def twice(x, budget):
    once = chunking.chunk(attend, (0, None), budget=budget)
    return once(once(x, x), x)


FUNCTIONS = {
    "chunk": lambda x: chunking.chunk(attend, (0, None), budget="512KiB")(x, x),
    "autochunk": lambda x: chunking.autochunk(attend, "1MiB")(x, x),
    "share_budget": chunking.share_budget(twice, "1GiB"),
    "fuse": fusion.fuse(lambda x: (x * jnp.sin(x[0])).ravel() + 1, rewrites="forced"),
    "sink_transposes": fusion.sink_transposes(lambda x: jnp.sin(x.T).T),
    "boundary": fusion.boundary,
    "resize": lambda x: layers.resize(x, (100, 20), mode="bicubic"),
}
LAYER_EXAMPLES = {
    **{name: create_example(name, n=5) for name in [*LAYER_NAMES, "block", "stack"]},
    "diffusion": create_diffusion_example(window=(2, 4)),
    "pair": (create_layer(layers.PairBlock, PAIR, **SMALL), *create_example("starting", n=5)[1:]),
}


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setenv("FNLIB_TUNE", "off")
    monkeypatch.setitem(platforms._PLATFORMS, current_platform().name, platforms._ACCELERATOR)


def lowered(fn, *args, backward=True):
    def both_passes(*args):
        results, pull = jax.vjp(fn, *args)
        return results, pull(results)

    jitted = jax.jit(both_passes if backward else fn)
    exported = jax.export.export(jitted, platforms=["cuda", "tpu"])(*args)
    assert "inlineable" not in exported.mlir_module()  # The CPU's way to keep values apart.
    return exported


def test_cases_cover_every_public_name():
    public = {name: getattr(m, name) for m in (chunking, fusion, layers) for name in m.__all__}
    covered = {*FUNCTIONS, *(type(layer).__name__ for layer, *_ in LAYER_EXAMPLES.values())}
    functions = {name for name, x in public.items() if callable(x) and name.islower()}
    modules = {name for name, x in public.items() if hasattr(x, "__abstractvars__")}
    assert (functions | modules) - covered == {"load_openfold", "openfold_state_dict", "report"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_lowers_with_its_gradient(name):
    assert lowered(FUNCTIONS[name], X).out_avals[-1].shape == X.shape


@pytest.mark.parametrize("name", LAYER_EXAMPLES)
def test_layer_lowers_in_full_precision(name):
    layer, inputs, masks = LAYER_EXAMPLES[name]
    # The blocks' backward passes are made of the other layers'.
    exported = lowered(lambda f, xs: f(*xs, *masks), layer, inputs, backward=name in LAYER_NAMES)
    products = [line for line in exported.mlir_module().splitlines() if ".dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
