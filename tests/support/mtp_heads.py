"""MTP heads in plain torch, written from the method. They have no cache, and hold weights by stored name."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny_models import FAMILY_SETTINGS, VOCAB_SIZE, randomise_vectors

# The target has one window layer and one full layer before those that share their KV, and one of each more.
GEMMA = FAMILY_SETTINGS["gemma 4, shared KV"] | {
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "vocab_size": VOCAB_SIZE + 5,
    "vocab_size_per_layer_input": VOCAB_SIZE + 5,
}


def _norm(rows, gain):
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + 1e-6) * gain


def _turn(heads, positions, frequencies):
    """Takes `[batch, head, row, dim]`."""
    angles, pairs = positions[:, None] * frequencies, len(frequencies)
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _attend(queries, keys, values, visible, scale):
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, visible, scale=scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2)


class _Head:
    """`mistake` names a wrong input, for showing that a test would notice it."""

    mistake = None

    def _linear(self, rows, name):
        return rows @ self.weights[f"{name}.weight"].T

    def _mlp(self, rows, name, activation=functional.silu):
        gate, up = (self._linear(rows, f"{name}.{part}_proj") for part in ("gate", "up"))
        return self._linear(activation(gate) * up, f"{name}.down_proj")

    def _join(self, embedded, hidden):
        return torch.cat([hidden, embedded] if self.mistake == "swapped" else [embedded, hidden], -1)

    @torch.no_grad()
    def read(self, tokens):
        """Runs the target on `[batch, token]`. Returns the hidden states of all but the last, and its KV."""
        inputs, options = [], {"return_shared_kv_states": True} if self.reads_kv else {}
        hook = self.target.model.norm.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
        out = self.target.model(tokens[:, :-1], use_cache=False, **options)
        hook.remove()
        hidden = inputs[0] if self.mistake == "before the norm" else out.last_hidden_state
        return hidden.roll(1, 1) if self.mistake == "shifted" else hidden, out.get("shared_kv_states")


class QwenHead(_Head):
    reads_kv = False

    def __init__(self, target):
        self.target = target
        config, width = target.config, target.config.hidden_size
        layer = target.model.layers[config.layer_types.index("full_attention")]
        shapes = {f"mtp.layers.0.{name}": one.shape for name, one in layer.state_dict().items()}
        shapes |= {
            f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes["mtp.fc.weight"] = (width, 2 * width)
        torch.manual_seed(1)
        self.weights = {
            name: (torch.randn(shape) * (0.3 if len(shape) == 1 else 0.1)).bfloat16().float()
            for name, shape in shapes.items()
        }

    def save(self, folder, fused=True):
        """Adds it to the target's checkpoint."""
        tensors = load_file(folder / "model.safetensors")
        ours = {name: one.detach().bfloat16() for name, one in self.weights.items()}
        if not fused:
            experts = "mtp.layers.0.mlp.experts"
            pairs = zip(ours.pop(f"{experts}.gate_up_proj"), ours.pop(f"{experts}.down_proj"), strict=True)
            for at, (gate_up, down) in enumerate(pairs):
                for part, one in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                    ours[f"{experts}.{at}.{part}_proj.weight"] = one
        save_file({name: one.clone() for name, one in (tensors | ours).items()}, folder / "model.safetensors")
        return folder

    def _norm(self, rows, name):
        return _norm(rows, 1 + self.weights[f"mtp.{name}.weight"])

    def _attention(self, rows):
        name, dim, positions = (
            "mtp.layers.0.self_attn",
            self.target.config.head_dim,
            torch.arange(rows.shape[1]),
        )
        queries, gates = self._linear(rows, f"{name}.q_proj").unflatten(2, (-1, 2, dim)).unbind(3)
        keys, values = (self._linear(rows, f"{name}.{part}_proj").unflatten(2, (-1, dim)) for part in "kv")
        frequencies = self.target.model.rotary_emb.inv_freq
        queries, keys = (
            _turn(self._norm(one, f"layers.0.self_attn.{part}_norm").transpose(1, 2), positions, frequencies)
            for part, one in (("q", queries), ("k", keys))
        )
        mixed = _attend(queries, keys, values.transpose(1, 2), positions[:, None] >= positions, dim**-0.5)
        return self._linear(mixed * gates.flatten(2).sigmoid(), f"{name}.o_proj")

    def _feed_forward(self, rows, name="mtp.layers.0.mlp"):
        if f"{name}.gate.weight" not in self.weights:
            return self._mlp(rows, name)
        scores, chosen = self._linear(rows, f"{name}.gate").topk(self.target.config.num_experts_per_tok)
        gate_up, down = (self.weights[f"{name}.experts.{part}_proj"][chosen] for part in ("gate_up", "down"))
        gate, up = torch.einsum("brkoi,bri->brko", gate_up, rows).chunk(2, -1)
        mixed = torch.einsum("brkoi,brki,brk->bro", down, functional.silu(gate) * up, scores.softmax(-1))
        shared = self._mlp(rows, f"{name}.shared_expert")
        return mixed + shared * self._linear(rows, f"{name}.shared_expert_gate").sigmoid()

    def __call__(self, tokens, hidden, shared=None):
        """Row t has the hidden state for t and token t + 1. Returns logits, and the next hidden states."""
        embedded = self._norm(self.target.model.embed_tokens(tokens), "pre_fc_norm_embedding")
        rows = self._linear(self._join(embedded, self._norm(hidden, "pre_fc_norm_hidden")), "mtp.fc")
        rows = rows + self._attention(self._norm(rows, "layers.0.input_layernorm"))
        rows = rows + self._feed_forward(self._norm(rows, "layers.0.post_attention_layernorm"))
        rows = self._norm(rows, "norm")
        return self.target.lm_head(rows), rows

    @torch.no_grad()
    def follow(self, tokens, path):
        """The logits after `tokens`, and after each token of a drafted `path`."""
        rows, (hidden, _), found = tokens[1:], self.read(torch.tensor([tokens])), []
        for token in [*path, None]:
            logits, states = self(torch.tensor([rows]), hidden)
            found.append(logits[0, -1])
            rows, hidden = [*rows, token], torch.cat([hidden, states[:, -1:]], 1)
        return torch.stack(found)


class GemmaAssistant(_Head):
    """`oracle` is transformers' own, with the same weights."""

    reads_kv = True

    def __init__(self, target, ordered=False, family="gemma4", **settings):
        self.target = target
        given = target.config
        text = {
            "model_type": f"{family}_text",
            "vocab_size": given.vocab_size,
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": GEMMA["head_dim"],
            "global_head_dim": GEMMA["global_head_dim"],
            "sliding_window": given.sliding_window,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        config = AutoConfig.for_model(
            f"{family}_assistant",
            text_config=copy.deepcopy(text | settings),
            backbone_hidden_size=given.hidden_size,
            use_ordered_embeddings=ordered,
            num_centroids=12,
            centroid_intermediate_top_k=4,
        )
        torch.manual_seed(1)
        self.oracle = AutoModelForCausalLM.from_config(config).requires_grad_(False)
        self.weights = self.oracle.state_dict()
        randomise_vectors(self.oracle.model)
        for one in self.weights.values():
            if one.is_floating_point():
                one.copy_((one.normal_(0, 0.1) if one.ndim == 2 else one).bfloat16())
            else:
                one.copy_(torch.randperm(len(one)))
        del self.weights["lm_head.weight"]

    def save(self, folder):
        self.oracle.save_pretrained(folder)
        return folder

    def _norm(self, rows, name):
        return _norm(rows, self.weights[f"{name}.weight"])

    def _attention(self, rows, name, kind, keys, values):
        positions = torch.arange(keys.shape[2])
        # Row t stands at position t + 1, and sees the keys up to t.
        ours, queries = positions[: rows.shape[1]], self._linear(rows, f"{name}.q_proj")
        behind = ours[:, None] - positions
        visible = (behind >= 0) & ((behind < self.target.config.sliding_window) | (kind == "full_attention"))
        queries = self._norm(queries.unflatten(2, (-1, keys.shape[3])), f"{name}.q_norm").transpose(1, 2)
        queries = _turn(queries, ours + 1, getattr(self.oracle.model.rotary_emb, f"{kind}_inv_freq"))
        return self._linear(_attend(queries, keys, values, visible, 1), f"{name}.o_proj")

    def __call__(self, tokens, hidden, shared):
        embedded = self.target.model.embed_tokens.weight[tokens]
        embedded = embedded * (1 if self.mistake == "unscaled" else embedded.shape[-1] ** 0.5)
        rows = self._linear(self._join(embedded, hidden), "pre_projection")
        for at, kind in enumerate(self.oracle.config.text_config.layer_types):
            name = f"model.layers.{at}"
            normed = self._norm(rows, f"{name}.input_layernorm")
            attended = self._attention(normed, f"{name}.self_attn", kind, *shared[kind])
            rows = rows + self._norm(attended, f"{name}.post_attention_layernorm")
            normed = self._norm(rows, f"{name}.pre_feedforward_layernorm")
            fed = self._mlp(normed, f"{name}.mlp", lambda gate: functional.gelu(gate, approximate="tanh"))
            rows = rows + self._norm(fed, f"{name}.post_feedforward_layernorm")
            rows = rows * self.weights[f"{name}.layer_scalar"]
        rows = self._norm(rows, "model.norm")
        logits = self._linear(rows, "model.embed_tokens")
        if (config := self.oracle.config).use_ordered_embeddings:
            best = self._linear(rows, "masked_embedding.centroids").topk(config.centroid_intermediate_top_k)
            kept = self.weights["masked_embedding.token_ordering"].view(config.num_centroids, -1)[
                best.indices
            ]
            logits = logits + torch.full_like(logits, -torch.inf).scatter(2, kept.flatten(2), 0)
        return logits, self._linear(rows, "post_projection")

    @torch.no_grad()
    def follow(self, tokens, path):
        (hidden, shared), found = self.read(torch.tensor([tokens])), []
        for token in [tokens[-1], *path]:
            logits, hidden = self(torch.full(hidden.shape[:2], token), hidden, shared)
            found.append(logits[0, -1])
        return torch.stack(found)
