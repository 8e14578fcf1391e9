"""The options of the losses, and the checks on them."""

from functools import lru_cache
from numbers import Real
from operator import index
from typing import NamedTuple, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy


class LossOptions(NamedTuple):
    """Checked options, as the Functions and kernels take them. A `softcap` of 0 is off.

    A user's `logit_scale` may be a tensor, which `split_scale` takes out for the Functions.
    """

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0
    z_loss: float = 0.0

    def with_reduction(self, reduction: str) -> "LossOptions":
        return LossOptions(self[0], reduction, *self[2:])

    def split_scale(self) -> tuple["LossOptions", Tensor]:
        return LossOptions(*self[:3], 1.0, *self[4:]), cast(Tensor, self.logit_scale)

    def has_no_extras(self) -> bool:
        """Whether the options that PyTorch lacks are all off."""
        return self[3:] == (1.0, 0.0, 0.0)


DEFAULT_OPTIONS = LossOptions()
LARGEST = 1e30  # an option and its inverse must be finite in float32


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def as_number(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def as_integer(name: str, value: int) -> int:
    if type(value) is not int:
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = index(value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value


def check_size(name: str, size: int) -> None:
    if as_integer(name, size) < 0:
        raise ValueError(f"{name} must not be negative, got {size}")


def check_probability(name: str, value: float) -> float:
    value = value if type(value) is float else as_number(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return value


def check_finite(name: str, value: float) -> float:
    value = as_number(name, value)
    if not -LARGEST <= value <= LARGEST:
        raise ValueError(f"{name} must be finite, within ±1e30, got {value}")
    return value


def check_positive(name: str, value: float) -> float:
    value = as_number(name, value)
    if not 1 / LARGEST <= value <= LARGEST:
        raise ValueError(f"{name} must be positive (1e-30 to 1e30), got {value}")
    return value


def check_eps(eps: float) -> float:
    eps = as_number("eps", eps)
    if not 1 / LARGEST <= eps < 0.5:
        raise ValueError(f"eps must be at least 1e-30 and below 0.5, got {eps}")
    return eps


def _checked(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> LossOptions:
    # Refuses a tensor, which `as_integer` takes: the cache would miss a change to its value.
    as_number("ignore_index", ignore_index)
    ignore_index = as_integer("ignore_index", ignore_index)
    check_reduction(reduction)
    label_smoothing = check_probability("label_smoothing", label_smoothing)
    logit_scale = check_finite("logit_scale", logit_scale)
    cap = 0.0 if softcap is None else check_positive("softcap", softcap)
    z_loss = as_number("z_loss", z_loss)
    if not 0 <= z_loss <= LARGEST:
        raise ValueError(f"z_loss must be between 0 and 1e30, got {z_loss}")
    return LossOptions(ignore_index, reduction, label_smoothing, logit_scale, cap, z_loss)


_remembered = lru_cache(typed=True)(_checked)


def loss_options(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> LossOptions:
    """Checks the options as a user gave them."""
    if type(logit_scale) is not float and isinstance(logit_scale, Tensor | Proxy):
        options = loss_options(ignore_index, reduction, label_smoothing, 1.0, softcap, z_loss)
        return LossOptions(*options[:3], cast(float, logit_scale), *options[4:])
    given = ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
    if is_dynamo_compiling():
        return _checked(*given)
    try:
        return _remembered(*given)
    except TypeError:  # perhaps unhashable, for which the check has better words
        pass
    return _checked(*given)
