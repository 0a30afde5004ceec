"""What is fixed before the first step: the vocabulary and the first weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from foredraft_drafter.training.corpus import Entry
from foredraft_drafter.training.example import Vocabulary
from foredraft_drafter.training.network import Attention, Mlp, Network
from foredraft_drafter.training.target import TargetTables

# The share of output tokens that may be neither in the draft vocabulary nor earlier in their sequence.
_UNREACHABLE = 0.002
_LONGEST_SHORTLIST = 32768
_RIDGE = 0.01
# With gains of 1, normalised queries and keys could not single out one position among hundreds.
_QK_NORM_GAIN = 1.25


def choose_vocabulary(entries: Iterable[Entry], tables: TargetTables) -> Vocabulary:
    uses = torch.zeros(len(tables.head), dtype=torch.long)
    first_uses = torch.zeros_like(uses)
    for entry in entries:
        prompt, answer = entry.tokens[: entry.prompt_length], entry.tokens[entry.prompt_length :]
        tokens, counts = torch.unique(answer, return_counts=True)
        uses[tokens] += counts
        first_uses[tokens[~torch.isin(tokens, prompt)]] += 1
    needs, ranking = first_uses.sort(descending=True, stable=True)
    lost_without = needs.flip(0).cumsum(0).flip(0)
    length = int((lost_without > _UNREACHABLE * uses.sum()).sum().clamp(1, _LONGEST_SHORTLIST))
    chosen = ranking[:length]
    shortlist = chosen[uses[chosen].argsort(descending=True, stable=True)]
    # A late id is a rare token, but the rows that only pad a table may be empty.
    sizes = torch.linalg.vector_norm(tables.embedding, dim=1).float()
    mask_token = int((sizes >= sizes.median() / 2).nonzero().max())
    return Vocabulary(shortlist.to(tables.head.device), mask_token)


@torch.no_grad()
def initialise(
    network: Network, tokens: Tensor, captured_layers: Tensor, tables: TargetTables, shortlist: Tensor
) -> None:
    """Starts as a drafter that repeats the tokens it attends to, which a short run would be slow to find.

    `captured_layers` is `[token, layer, hidden]`, for a sample of `tokens`.
    """
    hidden = network.shape.hidden_size
    for weight in network.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    captured_layers = captured_layers.float()
    # The median, because a few tokens are a thousand times larger than the rest.
    typical = captured_layers.abs().median(dim=0).values
    network.tap_scales.copy_(1 / (1.5 * typical.clamp(min=0.1 * float(typical.median()) + 1e-8)))
    for part in network.fc:
        part.mul_(0.7 * len(network.fc) ** -0.5)
    head = tables.head[shortlist].float()
    network.fc[0].add_(
        _fit(captured_layers[:, 0] * network.tap_scales[0], tables.head[tokens].float() - head.mean(dim=0))
    )
    for module in network.modules():
        if isinstance(module, Attention):
            for norm in (module.q_norm, module.k_norm):
                norm.weight.fill_(_QK_NORM_GAIN)
            nn.init.orthogonal_(module.v_proj.weight)
            values = module.v_proj.weight.view(network.shape.kv_heads, -1, hidden)
            group = network.shape.heads // network.shape.kv_heads
            module.o_proj.weight.copy_(values.repeat_interleave(group, dim=0).flatten(0, 1).T * 0.5 / group)
        elif isinstance(module, Mlp):
            module.down_proj.weight.mul_(0.1)
    spread = torch.linalg.vector_norm(tables.head[tokens].float() - head.mean(dim=0), dim=1).mean()
    network.norm.weight.fill_(1.5 / float(spread.clamp(min=1e-3)))


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix that gives the outputs' directions from the inputs', by ridge regression."""
    sizes = inputs.square().mean(dim=1, keepdim=True).sqrt()
    inputs = inputs / sizes.clamp(min=float(sizes.median()) + 1e-8)
    outputs = functional.rms_norm(outputs, outputs.shape[1:])
    gram = inputs.T @ inputs
    gram.diagonal().add_(_RIDGE * len(inputs))
    solution: Tensor = torch.linalg.solve(gram, inputs.T @ outputs)
    return solution.T
