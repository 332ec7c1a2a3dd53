"""Lets Triton 3.6's interpreter run under NumPy 2.4 and later. A card does not need it."""

# mypy: disable-error-code="import-untyped"
import functools
from typing import Any

import triton
from triton.runtime import interpreter


@functools.cache
def mend_interpreter() -> None:
    """It takes a loop's bound with int() of a one-element array, which NumPy now refuses."""
    if not triton.__version__.startswith("3.6."):
        return
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
