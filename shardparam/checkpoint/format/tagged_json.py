"""Python values as JSON data and back, with no pickle: a save's `extra`, such as a scheduler's or a generator's state.

What JSON has stays as it is. Anything else becomes an object with one key that starts with `$`, its *tag*: `(1, 2)` is
`{"$tuple": [1, 2]}`. A dict that would look like one is tagged itself.
"""

import base64
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from shardparam.base.dtypes import named
from shardparam.base.errors import WrongTypeError

_LONGEST_DECIMAL_BITS = 2048  # Python refuses to spell much longer integers in decimal
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS = {"$counter": Counter, "$ordered_dict": OrderedDict, "$dict": dict}
_BYTES = {"$bytes": bytes, "$bytearray": bytearray}


def encode(value: Any, what: str) -> Any:
    """JSON data from which `decode` makes an equal value. Raises, and calls the value `what`, if there is none."""
    try:
        return _encode(value, what)
    except RecursionError:
        raise WrongTypeError(f"{what} contains itself, or is nested too deeply to be stored as JSON") from None


def has_tags(data: Any) -> bool:
    """Whether `decode` would change anything in this result of `encode`."""
    if isinstance(data, dict):
        return _is_tagged(data) or any(map(has_tags, data.values()))
    return isinstance(data, list) and any(map(has_tags, data))


def decode(data: Any) -> Any:
    """The value that `encode` was given. A tensor comes back as a NumPy array where PyTorch is not installed."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if not _is_tagged(data):
        return {key: decode(item) for key, item in data.items()}
    ((tag, body),) = data.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(body)))
    if tag in _BYTES:
        return _BYTES[tag](base64.b64decode(body))
    return _LEAF_DECODERS[tag](body)


def _is_tagged(data: dict[str, Any]) -> bool:
    return len(data) == 1 and next(iter(data)).startswith("$")


def _encode(value: Any, where: str) -> Any:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, np.generic):  # before `float` and `str`, from which some inherit
        return {"$scalar": _encode_array(np.asarray(value), where)}
    if isinstance(value, int):
        return int(value) if value.bit_length() <= _LONGEST_DECIMAL_BITS else {"$int": hex(value)}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, list):
        return _encode_items(value, where)
    if isinstance(value, dict):
        return _encode_dict(value, where)
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: _encode_items(value, where)}
    for tag, kind in _BYTES.items():
        if isinstance(value, kind):
            return {tag: _base64(value)}
    if type(value) in (np.ndarray, np.memmap):
        return {"$array": _encode_array(value, where)}
    torch = sys.modules.get("torch")
    if torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter):
        return {"$tensor": _encode_tensor(torch, value, where)}
    raise _refusal(where, f"a {type(value).__name__}")


def _refusal(where: str, kind: str) -> WrongTypeError:
    return WrongTypeError(
        f"{where} is {kind}, which cannot be stored; use JSON data, tuples, sets, dicts with any of these as keys, "
        "bytes, arrays and dense tensors. For a scheduler or a generator, pass its state"
    )


def _encode_items(items: Any, where: str) -> list[Any]:
    return [_encode(item, f"{where}[{index}]") for index, item in enumerate(items)]


def _encode_dict(value: dict[Any, Any], where: str) -> dict[str, Any]:
    tag = next(tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind))
    pairs = [[_encode(key, f"a key of {where}"), _encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
    if tag == "$dict" and all(isinstance(key, str) for key, _ in pairs) and not _is_tagged(plain := dict(pairs)):
        return plain
    return {tag: pairs}


def _base64(data: Any) -> str:
    return base64.b64encode(data).decode()


def _encode_array(array: np.ndarray, where: str) -> dict[str, Any]:
    dtype = array.dtype
    is_narrow_float = dtype.name.startswith(("bfloat16", "float8_"))  # NumPy knows these only by name
    if not is_narrow_float and dtype.kind not in "biufcmMSU":
        raise _refusal(where, f"an array of dtype {dtype}")
    name = dtype.name if is_narrow_float else dtype.str
    return {"dtype": name, "shape": list(array.shape), "data": _base64(array.tobytes())}


def _decode_array(body: dict[str, Any]) -> np.ndarray:
    return np.ndarray(body["shape"], named(body["dtype"]), bytearray(base64.b64decode(body["data"])))


def _encode_tensor(torch: Any, tensor: Any, where: str) -> dict[str, Any]:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise _refusal(where, "a sparse, nested, quantized or meta tensor")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy().tobytes()
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "data": _base64(data)}


def _decode_tensor(body: dict[str, Any]) -> Any:
    try:
        import torch
    except ImportError:
        return _decode_array(body)
    tensor = torch.empty(body["shape"], dtype=getattr(torch, body["dtype"]), device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(base64.b64decode(body["data"]), np.uint8)
    return tensor


_LEAF_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$scalar": lambda body: _decode_array(body)[()],
    "$array": _decode_array,
    "$tensor": _decode_tensor,
}
