"""The decoder that every family uses, written once over a back end's operations."""

from collections.abc import Sequence
from typing import Generic

from foredraft_engine.backends.interface import Backend, Matrix, Operations, Rows
from foredraft_engine.checkpoint import Tensors
from foredraft_engine.config import ModelConfig, Shard
from foredraft_engine.lora import Target
from foredraft_engine.models.loader import Loader
from foredraft_engine.weight_scheme import ATTENTION_OUT, DOWN, GATE_UP, QKV


class Decoder(Generic[Matrix]):
    """One shard of a model. `config` is the whole model's. `captured_layers` are `HiddenStateSpec.layers`."""

    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        tensors: Tensors,
        backend: Backend[Matrix],
        captured_layers: Sequence[int] = (),
    ) -> None:
        self._captured_layers = sorted(set(captured_layers))
        load = Loader(config, shard, tensors, backend)
        self._epsilon = config.norm_epsilon
        self._embedding = load.table("model.embed_tokens")
        self._head = self._embedding if config.tied_embeddings else load.table("lm_head")
        self._layers = [load.layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = load.norm("model.norm", config.hidden_size)
        load.check_nothing_is_left()
        self._shape = config.narrowed(shard).base_shape

    def lora_targets(self) -> list[Target[Matrix]]:
        shapes, targets = self._shape.modules(), []
        for index, layer in enumerate(self._layers):
            matrices = (layer.qkv, layer.attention_out, layer.gate_up, layer.down)
            for matrix, names in zip(matrices, (QKV, ATTENTION_OUT, GATE_UP, DOWN), strict=True):
                modules = [f"model.layers.{index}.{name}" for name in names]
                widths = {module: shapes[module][0] for module in modules}
                targets.append(Target(matrix, shapes[modules[0]][1], widths, gated=names is GATE_UP))
        return targets

    def forward(self, ops: Operations[Matrix, Rows]) -> Rows:
        hidden = ops.embed(self._embedding)
        captures_last = len(self._layers) in self._captured_layers
        for index, layer in enumerate(self._layers):
            if index in self._captured_layers:
                ops.capture_layer(hidden)
            qkv = ops.linear(ops.rms_norm(hidden, layer.attention_norm, self._epsilon), layer.qkv)
            attended = ops.attention(qkv, index, layer.head_norms)
            if layer is self._layers[-1] and not captures_last:
                # Every key and value is stored by now, so the other rows have done their work.
                hidden, attended = ops.select_outputs(hidden), ops.select_outputs(attended)
            hidden = ops.add_linear(hidden, attended, layer.attention_out)
            inner = ops.swiglu(ops.rms_norm(hidden, layer.mlp_norm, self._epsilon), layer.gate_up)
            hidden = ops.add_linear(hidden, inner, layer.down)
        if captures_last:
            ops.capture_layer(hidden)
            hidden = ops.select_outputs(hidden)
        return ops.logits(ops.rms_norm(hidden, self._final_norm, self._epsilon), self._head)
