"""What the selected device can do. A function that is given the name of a `device` does not import Paddle."""

import warnings

from paddletrainer.backend.runtime import load_paddle

#: The name of the device that computes in host memory.
HOST = "cpu"
_PLUGINS_WITH_BFLOAT16 = ("npu", "intel_hpu", "iluvatar_gpu", "metax_gpu")


def current_device() -> str:
    return load_paddle().get_device()


def current_kind() -> str:
    """Return the device without the number of its card, such as "gpu" or "npu"."""
    return current_device().partition(":")[0]


def current_card() -> int:
    return int(current_device().partition(":")[2] or 0)


def is_plugin() -> bool:
    """Return whether the device comes from a CustomDevice plugin, and not from one of Paddle's own builds."""
    return current_kind() not in (HOST, "gpu", "xpu")


def has_own_memory(device: str | None = None) -> bool:
    """Return whether tensors must be copied to the device, and reading one back makes the host wait."""
    return (device or current_device()) != HOST


def has_16_bit_arithmetic(device: str | None = None) -> bool:
    """Return whether Paddle can multiply and add in float16 and bfloat16 on the device."""
    return (device or current_device()) != HOST


def may_ignore_bfloat16(device: str | None) -> bool:
    """Return whether this is a plugin for which `paddle.amp` does not allow bfloat16. It decides by the name."""
    return device is not None and device.partition(":")[0] not in (HOST, "gpu", "xpu", *_PLUGINS_WITH_BFLOAT16)


def autocasts_to(dtype: str) -> bool:
    """Return whether `paddle.amp` uses this 16-bit dtype here. Where it does not, it computes in float32 instead."""
    paddle = load_paddle()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with paddle.amp.auto_cast(dtype=dtype):
            one = paddle.ones([1, 1], "float32")
            return paddle.matmul(one, one).dtype != paddle.float32


def has_fused_kernels() -> bool:
    """Return whether Paddle has kernels such as flash attention for the device."""
    return current_device() != HOST


def has_sparse_optimizers() -> bool:
    """Return whether optimizers can apply a sparse gradient. Paddle's fall-back to the CPU would lose the update."""
    return current_kind() in (HOST, "gpu")


def differentiates_frozen_layer_norm() -> bool:
    """Return whether LayerNorm gives its input the right gradient when its weight is frozen. On a CPU it does not."""
    return current_device() != HOST


def can_be_deterministic() -> bool:
    """Return whether `runtime.set_deterministic` knows how to make the device repeat its results."""
    return current_kind() in (HOST, "gpu")


def card_name() -> str | None:
    """Return the product name of a GPU, the kind of any other accelerator, or None on a CPU."""
    kind = current_kind()
    return load_paddle().device.cuda.get_device_name() if kind == "gpu" else None if kind == HOST else kind


def memory_figures() -> dict[str, tuple[int, int]]:
    """Return the current and the peak bytes that are "allocated" and "reserved", if the device has its own memory."""
    if not has_own_memory():
        return {}
    # Without a number, these calls read card 0 of a plugin, whichever card is selected.
    device, card = load_paddle().device, current_card()
    return {
        "allocated": (device.memory_allocated(card), device.max_memory_allocated(card)),
        "reserved": (device.memory_reserved(card), device.max_memory_reserved(card)),
    }


def empty_cache() -> None:
    """Give the device's unused memory back to its driver."""
    if has_own_memory():
        load_paddle().device.empty_cache()


def is_cuda_build() -> bool:
    return load_paddle().is_compiled_with_cuda()


def select(device: str | None) -> str:
    """Select `device`, and return the one that was selected before. A name without a number is this process's card."""
    earlier = current_device()
    if device and device != earlier:
        load_paddle().set_device(device)
    return earlier
