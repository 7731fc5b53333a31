"""Selects a floating-point precision that the training device supports."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from edgeward.base.errors import InputError

TrainingPrecision = Literal["32-true", "bf16-mixed", "16-mixed"]  # Lightning's names


def select_precision(requested: TrainingPrecision | Literal["auto"]) -> TrainingPrecision:
    """Return the precision to train in, given the setting `optimiser.precision`.

    Raise InputError if `requested` is bfloat16 and the GPU does not support it.
    """
    if not torch.cuda.is_available():
        # Lightning has no float16 mixed precision on a CPU, so bfloat16 is the only 16-bit type there.
        return "32-true" if requested in ("auto", "32-true") else "bf16-mixed"
    supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if requested == "auto":
        return "bf16-mixed" if supports_bfloat16 else "16-mixed"
    if requested == "bf16-mixed" and not supports_bfloat16:
        raise InputError(
            "optimiser.precision is bf16-mixed, but this GPU does not support bfloat16. "
            "Set it to auto, 16-mixed or 32-true."
        )
    return requested


@contextmanager
def use_supported_kernels(precision: TrainingPrecision) -> Iterator[None]:
    """Disable oneDNN within the context if it cannot train in `precision` on this CPU.

    Under autocast, PyTorch dispatches an LSTM to oneDNN without checking for 16-bit support, and oneDNN then
    fails on a CPU that has only AVX2. PyTorch's native kernels run on every CPU.
    """
    was_enabled = torch.backends.mkldnn.enabled
    if precision != "32-true" and not torch.cuda.is_available() and not _can_train_bfloat16_lstm():
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


def _can_train_bfloat16_lstm() -> bool:
    """Try one forward and backward pass on the CPU, as PyTorch has no public query for this."""
    with torch.random.fork_rng(devices=[]):  # initialising the layer must not advance the seeded generator
        lstm = nn.LSTM(2, 2)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            output, _ = lstm(torch.zeros(2, 2, 2))
        output.float().sum().backward()
    except RuntimeError:
        return False
    return True
