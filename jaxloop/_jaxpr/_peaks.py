"""How fast accelerators can be."""

# The makers' dense bfloat16 TFLOP/s for one device, by a part of `Device.device_kind`.
_TERAFLOPS = {
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7x": 1155,  # Each chip is two devices.
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 990,
    "B200": 2250,
    "GB200": 2500,
    "L4": 121,
    "L40S": 362,
}


def flops_of(device_kind: str) -> float | None:
    """Returns the peak FLOP/s of a device such as "NVIDIA A100-SXM4-80GB"; None for one that is not known."""
    words = f" {device_kind.replace('-', ' ')} "
    if " MIG " in words:
        return None  # A slice has only a part of the chip that it is named after.
    known = [name for name in _TERAFLOPS if f" {name} " in words]  # Whole words: an L40 is no L4.
    return _TERAFLOPS[max(known, key=len)] * 1e12 if known else None
