"""Quantised matrices that use every code of their format."""

import torch

from foredraft_engine.quantised import Quantised


def random_weight(kind, outputs, inputs, group):
    shape, groups = (outputs, inputs), (outputs, -(-inputs // group))
    scales = 0.5 + torch.rand(groups)
    if kind == "int4":
        values, zeros = (torch.randint(16, size, dtype=torch.uint8) for size in (shape, groups))
        return Quantised(kind, values, scales / 32, group, zeros)
    if kind == "mxfp4":
        values = torch.randint(16, shape, dtype=torch.uint8)
        return Quantised(kind, values, 2.0 ** torch.randint(-7, -3, groups), group)
    codes = torch.randint(256, shape, dtype=torch.uint8)
    if kind == "int8":
        return Quantised(kind, codes.view(torch.int8), scales / 512, group)
    codes[codes % 128 == 127] = 0  # These are NaN.
    return Quantised(kind, codes.view(torch.float8_e4m3fn), scales / 512, group)
