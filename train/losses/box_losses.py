"""The tensor type that a box loss returns."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

# The names under which operators, methods and in-place methods reach `__torch_function__`, without underscores.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "multiply", "div", "rdiv", "divide", "pow"}


class BoxLosses(Tensor):
    """Losses of shape (N,), which arithmetic pairs with an (N, 1) operand element by element.

    torchvision weights boxes with shape (N,) and ultralytics with (N, 1). A plain tensor of either shape would
    silently broadcast against the other to (N, N). An operation that keeps the number of dimensions keeps this type.
    """

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            losses = next((arg for arg in args if isinstance(arg, cls)), None)
            if losses is None:
                return func(*args, **(kwargs or {}))
            has_column = any(isinstance(arg, Tensor) and arg.shape == (*losses.shape, 1) for arg in args)
            if has_column and func.__name__.strip("_") in _ARITHMETIC:
                args = tuple(arg.unsqueeze(-1) if arg is losses else arg for arg in args)
            result = func(*args, **(kwargs or {}))
            keeps_type = type(result) is Tensor and result.is_floating_point() and result.ndim == losses.ndim > 0
            return result.as_subclass(cls) if keeps_type else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as a plain tensor, so that a checkpoint never needs this class."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return deepcopy(self.as_subclass(Tensor), memo).as_subclass(BoxLosses)
