"""Reads part of a module's matrix, which may have been published quantised."""

import math

import torch

from foredraft.errors import SetupError
from foredraft_engine.checkpoint import FLOATS, Tensors
from foredraft_engine.models.builder import Slice
from foredraft_engine.quantised import Quantised, Weight
from foredraft_engine.shard import Shard
from foredraft_engine.weight_scheme import WeightScheme

# What quantisers also store. It concerns activations or the KV cache, or repeats a shape.
UNUSED_TENSORS = (
    *("*_shape", "*.input_scale", "*.input_scale_ub", "*.input_zero_point", "*.activation_scale"),
    *("*.[qkv]_scale", "*.[qkv]_zero_point", "*.kv_scale", "*.prob_scale"),
    *("*.[kv]_proj.output_scale", "*.[kv]_proj.output_zero_point"),
)
# In a word.
_NIBBLES, _BYTES = 8, 4
# Where in a word, from the lowest nibble, each of eight neighbouring values lies.
_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
# compressed-tensors adds this to its signed 4-bit values and zero points, and the other to packed bytes.
_SIGN_OFFSET, _BYTE_SIGN_OFFSET = 8, 128


def _covering(span: range, size: int) -> range:
    """Which runs of `size` hold some of the span."""
    return range(span.start // size, math.ceil(span.stop / size))


def _owners(span: range, size: int) -> torch.Tensor:
    """For each of the span, which of the covering runs of `size` holds it."""
    return torch.tensor(span) // size - span.start // size


def _unpack(words: torch.Tensor, wanted: range, order: tuple[int, ...] = _IN_ORDER) -> torch.Tensor:
    """Takes the int32 columns that cover `wanted`, and returns those columns of uint8."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(len(words), -1, _NIBBLES)
    if order != _IN_ORDER:
        nibbles = nibbles[:, :, list(order)]
    return nibbles.flatten(1).narrow(1, wanted.start % _NIBBLES, len(wanted))


def read_weight(tensors: Tensors, scheme: WeightScheme | None, part: Slice) -> Weight:
    """What is stored decides whether it is quantised, since configs spell their exceptions in many ways."""
    name, shape = f"{part.module}.weight", (part.outputs, part.inputs)
    if (
        scheme is None
        or scheme.layout == "mxfp4"
        or (name in tensors and tensors.describe(name)[0] in FLOATS)
    ):
        return tensors.read(name, *shape, rows=part.rows, columns=part.columns)
    rows = range(part.rows.start, min(part.rows.stop, part.outputs)) if part.rows else range(part.outputs)
    return _Unpacker(tensors, scheme, part.module, shape, rows, part.columns or range(part.inputs)).read()


def read_bias(tensors: Tensors, part: Slice, shard: Shard) -> torch.Tensor:
    bias = tensors.read(f"{part.module}.bias", part.outputs, rows=part.rows)
    # The ranks' products with their columns are summed, so only one of them may add the bias.
    return torch.zeros_like(bias) if part.columns and shard.rank else bias


class _Unpacker:
    """One module's `[outputs, inputs]` matrix, of which these rows and columns are wanted."""

    def __init__(
        self,
        checkpoint: Tensors,
        scheme: WeightScheme,
        module: str,
        shape: tuple[int, int],
        rows: range,
        columns: range,
    ) -> None:
        self._checkpoint = checkpoint
        self._scheme = scheme
        self._module = module
        self._outputs, self._inputs = shape
        self._rows = rows
        self._columns = columns
        self._stored_group = scheme.group or self._inputs
        self._group_count = math.ceil(self._inputs / self._stored_group)
        self._groups = _covering(columns, self._stored_group)

    def read(self) -> Quantised:
        readers = {
            "fp8": self._fp8,
            "int8": self._int8,
            "packed-int8": self._packed_int8,
            "awq": self._awq,
            "pack-quantized": self._pack_quantized,
        }
        values, scales, zeros = readers[self._scheme.layout]()
        self._check_order()
        self._check_symmetry()
        group = self._scheme.group_within(self._columns)
        assert group, "ModelConfig.check_ranks refuses such a shard"
        owners = _owners(self._columns[::group], self._stored_group)
        return Quantised(
            "int4" if zeros is not None else "int8" if values.dtype == torch.int8 else "fp8",
            values.contiguous(),
            scales.float()[:, owners].contiguous(),
            group,
            None if zeros is None else zeros[:, owners].contiguous(),
        )

    def _part(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, *dtypes: str
    ) -> torch.Tensor:
        return self._checkpoint.read(
            f"{self._module}.{name}", *shape, rows=rows, columns=columns, dtypes=dtypes or FLOATS
        )

    def _fp8(self) -> tuple[torch.Tensor, torch.Tensor, None]:
        values = self._part("weight", (self._outputs, self._inputs), self._rows, self._columns, "F8_E4M3")
        return values, self._byte_scales(), None

    def _int8(self) -> tuple[torch.Tensor, torch.Tensor, None]:
        values = self._part("weight", (self._outputs, self._inputs), self._rows, self._columns, "I8")
        return values, self._byte_scales(), None

    def _packed_int8(self) -> tuple[torch.Tensor, torch.Tensor, None]:
        shape, words = (self._outputs, math.ceil(self._inputs / _BYTES)), _covering(self._columns, _BYTES)
        stored = self._part("weight_packed", shape, self._rows, words, "I32").flatten().view(torch.uint8)
        values = stored.view(len(self._rows), -1).narrow(1, self._columns.start % _BYTES, len(self._columns))
        return (values - _BYTE_SIGN_OFFSET).view(torch.int8), self._byte_scales(), None

    def _byte_scales(self) -> torch.Tensor:
        # Despite the name, the stored values are multiplied by this one too.
        name = "weight_scale_inv"
        if f"{self._module}.{name}" not in self._checkpoint:
            name = "weight_scale"
        _, shape = self._checkpoint.describe(f"{self._module}.{name}")
        if self._scheme.group is None and shape in ((), (1,), (1, 1), (self._outputs,)):
            scales = self._checkpoint.read(f"{self._module}.{name}", *shape).reshape(-1, 1)
            return scales.expand(self._outputs, 1)[self._rows.start : self._rows.stop]
        height = self._scheme.block_rows
        blocks = (math.ceil(self._outputs / height), self._group_count)
        scales = self._part(name, blocks, _covering(self._rows, height), self._groups)
        return scales[_owners(self._rows, height)]

    def _awq(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Everything is stored transposed, and a word holds eight outputs."""
        width, words = math.ceil(self._outputs / _NIBBLES), _covering(self._rows, _NIBBLES)
        values = self._part("qweight", (self._inputs, width), self._columns, words, "I32")
        zeros = self._part("qzeros", (self._group_count, width), self._groups, words, "I32")
        scales = self._part("scales", (self._group_count, self._outputs), self._groups, self._rows)
        return _unpack(values, self._rows, _AWQ_ORDER).T, scales.T, _unpack(zeros, self._rows, _AWQ_ORDER).T

    def _pack_quantized(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A word of the weights holds eight inputs, and a word of the zero points eight outputs."""
        shape, words = (self._outputs, math.ceil(self._inputs / _NIBBLES)), _covering(self._columns, _NIBBLES)
        values = _unpack(self._part("weight_packed", shape, self._rows, words, "I32"), self._columns)
        scales = self._part("weight_scale", (self._outputs, self._group_count), self._rows, self._groups)
        if self._scheme.symmetric:
            return values, scales, torch.full(scales.shape, _SIGN_OFFSET, dtype=torch.uint8)
        shape, words = (
            (math.ceil(self._outputs / _NIBBLES), self._group_count),
            _covering(self._rows, _NIBBLES),
        )
        zeros = self._part("weight_zero_point", shape, words, self._groups, "I32")
        return values, scales, _unpack(zeros.T, self._rows).T

    def _check_symmetry(self) -> None:
        """Early releases of compressed-tensors stored the zero points of symmetric weights too."""
        if (
            not self._scheme.symmetric
            or (name := f"{self._module}.weight_zero_point") not in self._checkpoint
        ):
            return
        dtype, shape = self._checkpoint.describe(name)
        if self._checkpoint.read(name, *shape, dtypes=(dtype,)).float().any():
            raise SetupError(f"{name} is not zero, and config.json says that the weights are symmetric")

    def _check_order(self) -> None:
        """compressed-tensors heeds this tensor whatever config.json says. A -1 in it means unset."""
        if (name := f"{self._module}.weight_g_idx") not in self._checkpoint:
            return
        groups = self._checkpoint.read(name, self._inputs, dtypes=("I32", "I64")).long()
        if -1 not in groups and not torch.equal(groups, _owners(range(self._inputs), self._stored_group)):
            raise SetupError(
                f"{name} reorders the groups' inputs (actorder 'group'), which is not implemented",
                reason="UNSUPPORTED_OPTION",
            )
