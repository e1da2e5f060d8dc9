"""What makes a step fast on the machine at hand."""

import ctypes
import platform

import torch

# The numbers of mallopt's settings, in glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
ALIGNMENT = 8
"""A card multiplies matrices much faster if their sizes are multiples of this."""
LARGEST_PASS = 16 << 30


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it. Other CPUs would emulate it, which is slower."""
    is_native = device.type != "cpu" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_native else torch.float32


def arithmetic(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) != torch.float32)


def room_for_a_pass(device: torch.device) -> int:
    """In bytes. A CPU gains nothing from several documents at once, and would pay for filling."""
    if device.type == "cpu":
        return 0
    return min(LARGEST_PASS, int(torch.cuda.mem_get_info()[0]) // 3)


def keep_freed_memory() -> None:
    """glibc hands a large tensor's pages back when it is freed, and every pass faults them in."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
