"""A torch operator with its inputs, as every reader describes it."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

CONVOLUTION, CONVOLUTION_BACKWARD = CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
SDPA = "aten::scaled_dot_product_attention"
OPTIMIZER_STEP = "Optimizer.step#"  # How the name of torch's own range around an optimizer's step begins.

_MOST_ELEMENTS = 2**56  # Far more than any memory holds.

Shape = tuple[int, ...]


class Operator(NamedTuple):
    """An operator's name and its tensor inputs. `dtypes` and `elements` go with `shapes`, but nsys records neither."""

    name: str
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str | None, ...] = ()  # As torch names them: "bfloat16".
    elements: tuple[int, ...] = ()  # In memory, which is fewer than the shape's for an expanded tensor.
    # Only of CONVOLUTIONS: the output, or the gradients of the input and the weight, with () for one that is not made.
    outputs: tuple[Shape, ...] = ()
    is_causal: bool | None = None  # Only of SDPA, in a torch trace.


def is_shape(sizes: object) -> bool:
    """Whether they are the sizes of a tensor that is no scalar."""
    if not (isinstance(sizes, list | tuple) and sizes):
        return False
    return all(type(size) is int and 0 <= size < _MOST_ELEMENTS for size in sizes) and prod(sizes) < _MOST_ELEMENTS
