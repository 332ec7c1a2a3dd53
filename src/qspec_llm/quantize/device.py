"""Where the quantizer's large products run: NumPy, or PyTorch when it has a GPU."""

import importlib
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from importlib import metadata
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qspec_llm.quantize.workers import CallersThread

T = TypeVar("T")
R = TypeVar("R")
Array = Any
"""A NumPy array or a PyTorch tensor. Code that takes one keeps to what both can do."""


@dataclass(frozen=True)
class ArrayDevice:
    xp: ModuleType = np
    name: str = "cpu"
    workers: Executor = field(default_factory=CallersThread)

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Runs a task for each item, and returns their results in order."""
        return list(self.workers.map(function, items))

    def alone(self) -> "ArrayDevice":
        """The same device, for use inside a task."""
        return replace(self, workers=CallersThread())

    def put(self, array: NDArray[Any]) -> Array:
        """The result may share memory with `array`."""
        return self.xp.asarray(np.ascontiguousarray(array), device=self.name)

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(self.xp.asarray(array, device="cpu"))

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.xp.float32, device=self.name)


def blocks(end: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, end)) for first in range(start, end, size)]


def fastest_device() -> ArrayDevice:
    try:
        if metadata.version("torch").endswith("+cpu"):  # Spares a slow import.
            return ArrayDevice()
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        return ArrayDevice()
    return ArrayDevice(torch, "cuda") if torch.cuda.is_available() else ArrayDevice()
