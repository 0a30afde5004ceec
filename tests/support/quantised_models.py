"""Tiny checkpoints in the published quantised formats, each with a twin of the same values as floats."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.tiny_models import save_model

# With two ranks, the second one's inputs of `down_proj` begin in the middle of a group.
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.1}
GROUP = 64
IGNORED = "model.layers.0.self_attn.o_proj"


def compressed_tensors(stored, ignore=("lm_head",), activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": stored,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
        "quantization_status": "compressed",
    }


def _words(nibbles, order=range(8)):
    """Eight columns to an int32."""
    padded = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(padded[:, :, column] << 4 * place for place, column in enumerate(order)).to(torch.int32)


def _spread(scales, weight, rows, columns):
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]


def _fp8(weight, name="weight_scale", rows=1, columns=None):
    """No `rows` gives one scale in all, with the activations' scale that such checkpoints have."""
    height, columns = rows or len(weight), columns or weight.shape[1]
    bands = weight.abs().split(height)
    scales = torch.tensor([[block.max() / 448 for block in band.split(columns, 1)] for band in bands])
    spread = _spread(scales, weight, height, columns)
    values = (weight / spread).to(torch.float8_e4m3fn)
    stored = {name: scales} if rows else {name: scales[0, 0], "input_scale": torch.tensor(0.3)}
    return {"weight": values, **stored}, values.float() * spread


def _int8(weight, *, packed=False, whole=False):
    """As the library rounds: to 256 steps, so -128 occurs."""
    peaks = weight.abs().max().view(1) if whole else weight.abs().amax(1, keepdim=True)
    scales = (peaks / 127.5).bfloat16()
    values = (weight / scales).round().clamp(-128, 127)
    stored = {"weight": values.to(torch.int8)}
    if packed:
        words = sum((values[:, place::4].long() + 128) << 8 * place for place in range(4))
        stored = {"weight_packed": words.to(torch.int32), "weight_shape": torch.tensor(weight.shape)}
    return stored | {"weight_scale": scales}, values * scales


def _int4(weight, layout, group=GROUP):
    group = group or weight.shape[1]
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(2), groups.amax(2)
    scales = ((torch.maximum(-low, high) * 2 if layout == "symmetric" else high - low) / 15).half()
    zeros = torch.full_like(low, 8) if layout == "symmetric" else (-low / scales).round().clamp(0, 15)
    steps, offsets = (_spread(one.float(), weight, 1, group) for one in (scales, zeros))
    values = (weight / steps + offsets).round().clamp(0, 15)
    if layout == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {"qweight": _words(values.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
    else:
        stored = {"weight_packed": _words(values), "weight_scale": scales}
        stored |= {"weight_shape": torch.tensor(weight.shape)}
        stored |= {"weight_zero_point": _words(zeros.T).T} if layout == "asymmetric" else {}
    return stored, (values - offsets) * steps


_FP8 = {"type": "float", "num_bits": 8}
_INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
# For each: the quantization_config, how a matrix is stored, and the modules that stay floats.
FORMATS = {
    "fp8 tensor": (
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head", IGNORED]},
        lambda weight: _fp8(weight, rows=None),
        ["lm_head", IGNORED],
    ),
    "fp8 channel": ({"quant_method": "fp8"}, _fp8, ["lm_head"]),
    "fp8 block": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 128]},
        lambda weight: _fp8(weight, "weight_scale_inv", 48, 128),
        ["lm_head"],
    ),
    "float-quantized": (
        compressed_tensors("float-quantized", [], _FP8 | {"dynamic": True}, strategy="channel", **_FP8),
        _fp8,
        [],
    ),
    "w8a8": (
        compressed_tensors("int-quantized", activations=_INT8 | {"strategy": "token"}, **_INT8),
        _int8,
        ["lm_head"],
    ),
    "w8a8 tensor": (
        compressed_tensors("naive-quantized", [], **_INT8 | {"strategy": "tensor"}),
        lambda weight: _int8(weight, whole=True),
        [],
    ),
    "w8a16": (compressed_tensors("pack-quantized", [], **_INT8), lambda one: _int8(one, packed=True), []),
    "awq": (
        {"quant_method": "awq", "group_size": GROUP, "modules_to_not_convert": ["0.self_attn.o_"]},
        lambda weight: _int4(weight, "awq"),
        ["lm_head", IGNORED],
    ),
    "w4a16": (
        compressed_tensors("pack-quantized", ["lm_head", r"re:.*\.0\..*o_proj"], actorder="weight", **_INT4),
        lambda weight: _int4(weight, "symmetric"),
        ["lm_head", IGNORED],
    ),
    "w4a16 asymmetric": (
        compressed_tensors("pack-quantized", [], symmetric=False, **_INT4),
        lambda weight: _int4(weight, "asymmetric"),
        [],
    ),
    "w4a16 channel": (
        compressed_tensors("pack-quantized", num_bits=4, strategy="channel"),
        lambda weight: _int4(weight, "symmetric", None),
        ["lm_head"],
    ),
}


def save_quantised(folder, name, **settings):
    """Returns two folders inside this one: the quantised model, and its float32 twin. Routers stay floats."""
    config, store, floats = FORMATS[name]
    twin = save_model(folder / "twin", **SHAPE | settings)
    quantised = shutil.copytree(twin, folder / "quantised")
    plain, stored = load_file(twin / "model.safetensors"), {}
    for key, weight in plain.items():
        module = key.removesuffix(".weight")
        if (
            weight.ndim == 1
            or module in ("model.embed_tokens", *floats)
            or "router" in module
            or module.endswith(".gate")
        ):
            stored[key] = weight
        elif weight.ndim == 2:
            parts, plain[key] = store(weight.float())
            stored |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
        else:
            experts, twins = zip(*map(store, weight.float()), strict=True)
            plain[key] = torch.stack(twins)
            for part in experts[0]:
                # Bare parameters have suffixes where modules have parts.
                name = f"{module}.{part}" if module != key else key + part.removeprefix("weight")
                stored[name] = torch.stack([expert[part] for expert in experts])
    return _save_pair(quantised, stored, config, twin, plain)


def _save_pair(quantised, stored, config, twin, plain):
    save_file(stored, quantised / "model.safetensors")
    (twin / "model.safetensors").unlink()
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    path = quantised / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return quantised, twin


def save_mxfp4(folder, **settings):
    """Like `save_quantised`, for gpt-oss. transformers makes the twin's experts from the codes."""
    twin = save_model(folder / "twin", **settings)
    quantised = shutil.copytree(twin, folder / "quantised")
    plain = load_file(twin / "model.safetensors")
    stored = dict(plain)
    for key in [key for key in plain if key.endswith("_proj") and ".experts." in key]:
        count, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales).contiguous()
    return _save_pair(quantised, stored, {"quant_method": "mxfp4"}, twin, plain)
