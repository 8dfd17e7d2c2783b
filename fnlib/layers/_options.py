"""The keyword arguments that control how a layer runs."""

from typing import TypedDict

from jax.lax import PrecisionLike


class Options(TypedDict, total=False):
    """Keyword arguments that the call of every layer accepts.

    Attributes:
        budget: The working memory beyond inputs and outputs, in bytes or as `"256MiB"`.
        chunk_size: The number of rows in a chunk. By default, the fastest that fits the budget.
        precision: The precision of matrix products. By default, that of the input's dtype.
        fused_attention: True forces cuDNN's attention kernel on a GPU, and requires bfloat16 or
            float16 inputs. False excludes all library kernels. By default, the fastest is used.
    """

    budget: int | str | None
    chunk_size: int | None
    precision: PrecisionLike
    fused_attention: bool | None


def check_options(options: Options) -> None:
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        expected = sorted(Options.__optional_keys__)
        raise TypeError(f"Unknown keyword arguments {unknown}: expected any of {expected}.")
