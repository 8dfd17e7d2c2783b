import runpy

import jax
import jax.numpy as jnp
import pytest

from fnlib.jaxprs.hlo import Shape, parse_module

TEXT = r"""HloModule demo, is_scheduled=true

%body (p: f32[4,3]) -> f32[12] {
  %p = f32[4,3]{1,0:T(8,128)} parameter(0)
  ROOT %flat = f32[12]{0} bitcast(%p), metadata={op_name="a, \"b\") stack_frame_id=3"}
}

ENTRY %main.1 (x: f32[4,3], n: s4[<=5]) -> (f32[12], (pred[2], token[])) {
  %n = s4[<=5]{0} parameter(1)
  %x = f32[4,3]{1,0} parameter(0)
  %c = pred[2]{0} constant({1, 0})
  %f-1.a = f32[12]{0} fusion(f32[4,3]{1,0} %x), kind=kLoop, calls=%body, dimensions={0,2}
  ROOT %t = (f32[12]{0}, /*index=1*/(pred[2]{0}, token[])) tuple(%f-1.a, /*index=1*/%c)
}
"""


def compiled(fn, *args):
    return parse_module(jax.jit(fn).lower(*args).compile().as_text())


def test_parse_module_reads_instruction_fields():
    module = parse_module(TEXT)
    (fusion,) = module.fusions()
    assert (fusion.name, fusion.operands, fusion.called) == ("f-1.a", ("x",), ("body",))
    assert fusion.attributes["kind"] == "kLoop"
    assert fusion.integers("dimensions") == (0, 2)
    assert module.body(fusion).root.op_name == 'a, "b") stack_frame_id=3'
    assert module.entry.instructions["c"].literal == "{1, 0}"
    assert module.entry.root.operands == ("f-1.a", "c")
    assert module.entry.root.shapes == (
        Shape("f32", (12,)),
        Shape("pred", (2,)),
        Shape("token", ()),
    )
    assert module.entry.root.nbytes == 50
    assert [(p.name, p.nbytes) for p in module.entry.parameters] == [("x", 48), ("n", 3)]


def test_fusions_include_loops_and_branches():
    def fn(x):
        x = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: jnp.exp(x) + 1, x)

    module = compiled(fn, jnp.ones(4096))
    opcodes = {inner.opcode for fusion in module.fusions() for inner in module.body(fusion)}
    assert {"sine", "cosine", "exponential"} <= opcodes


def test_stack_lists_innermost_frame_first(tmp_path):
    path = tmp_path / 'mod "è" 模型.py'
    path.write_text(
        "import jax\n"
        "def inner(x):\n"
        "    return jax.lax.sin(x)\n"
        "def outer(x):\n"
        "    return inner(x) * 2\n"
    )
    module = compiled(runpy.run_path(str(path))["outer"], jnp.ones(8))
    (sine,) = (i for c in module.computations.values() for i in c if i.opcode == "sine")
    frames = [(frame.file, frame.line, frame.function) for frame in sine.stack[:2]]
    assert frames == [(str(path), 3, "inner"), (str(path), 5, "outer")]


def test_parse_module_rejects_other_text():
    with pytest.raises(ValueError, match="HloModule"):
        parse_module("module @jit_f {}")
