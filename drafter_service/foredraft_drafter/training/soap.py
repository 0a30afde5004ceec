"""SOAP with one rotated side (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of the gradients.

It serves Muon's purpose at a sixth of the arithmetic, which counts when steps are small.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from foredraft_drafter.training.training_group import TrainingGroup

_BETA1, _BETA2 = 0.9, 0.99
_EPSILON = 1e-12
# The basis is renewed at every tenth step, and more rarely once the gradients have settled.
_RENEWAL_STEPS, _SETTLED_STEPS, _SETTLED_RENEWAL_STEPS = 10, 1000, 50
_WEIGHT_DECAY = 0.02
# These write to the residual stream. Every matrix is rotated on its side of that stream.
_OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight")


def _oriented(name: str, tensor: Tensor) -> Tensor:
    """A view whose last dimension is the rotated one."""
    return tensor.T if name.endswith(_OUTPUT_PROJECTIONS) else tensor


class Soap:
    """Vectors get plain Adam. One rank updates each weight, and broadcasts it."""

    def __init__(self, weights: Mapping[str, Tensor], group: TrainingGroup) -> None:
        self._weights = weights
        self._group = group
        by_size = sorted(weights, key=lambda name: -weights[name].numel())
        self._owners = {name: index % group.size for index, name in enumerate(by_size)}
        self._states: dict[str, dict[str, Tensor]] = {}
        for name, weight in weights.items():
            shape = _oriented(name, weight).shape
            state = self._states[name] = {"mean": weight.new_zeros(shape), "square": weight.new_zeros(shape)}
            if weight.ndim == 2:
                state |= {part: weight.new_zeros(shape[1], shape[1]) for part in ("basis", "covariance")}

    def gather_state(self) -> dict[str, Tensor]:
        """Every rank calls it. Writing to the tensors sets the state."""
        tensors: dict[str, Tensor] = {}
        for name, state in self._states.items():
            self._group.broadcast((tensor, self._owners[name]) for tensor in state.values())
            tensors |= {f"{name}.{part}": tensor for part, tensor in state.items()}
        return tensors

    @torch.no_grad()
    def step(self, step: int, matrix_rate: float, vector_rate: float) -> None:
        """Steps count from 0."""
        correction = (1 - _BETA2 ** (step + 1)) ** 0.5 / (1 - _BETA1 ** (step + 1))
        for name, weight in self._weights.items():
            if self._owners[name] != self._group.rank:
                continue
            assert weight.grad is not None
            state, gradient = self._states[name], _oriented(name, weight.grad)
            if weight.ndim == 1:
                weight.sub_(_adam(state, gradient), alpha=vector_rate * correction)
                continue
            _update_preconditioner(state, gradient, step)
            update, basis = _adam(state, gradient @ state["basis"]), state["basis"]
            decay = 1 - matrix_rate * _WEIGHT_DECAY
            _oriented(name, weight).addmm_(update, basis.T, beta=decay, alpha=-matrix_rate * correction)
        self._group.broadcast((weight.data, self._owners[name]) for name, weight in self._weights.items())


def _adam(state: Mapping[str, Tensor], gradient: Tensor) -> Tensor:
    state["mean"].lerp_(gradient, 1 - _BETA1)
    state["square"].mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
    return state["mean"] / state["square"].sqrt().add_(_EPSILON)


def _update_preconditioner(state: Mapping[str, Tensor], gradient: Tensor, step: int) -> None:
    basis, covariance = state["basis"], state["covariance"]
    early = step < 4
    if early or step % 2 == 0:
        covariance.addmm_(gradient.T, gradient, beta=0.95, alpha=0.05)
    if step == 0:
        basis.copy_(torch.linalg.eigh(covariance.double()).eigenvectors.flip(1))
    elif early or step % (_RENEWAL_STEPS if step < _SETTLED_STEPS else _SETTLED_RENEWAL_STEPS) == 0:
        # One power iteration keeps each direction near its old self, so that Adam's averages stay valid.
        pushed = covariance @ basis
        order = (basis * pushed).sum(dim=0).argsort(descending=True)
        renewed = torch.linalg.qr(pushed[:, order]).Q
        state["mean"].copy_(state["mean"] @ (basis.T @ renewed))
        state["square"].copy_(state["square"][:, order])
        basis.copy_(renewed)
