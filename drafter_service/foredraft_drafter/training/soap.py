"""SOAP with one rotated side (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of the gradients.

It serves Muon's purpose at a sixth of the arithmetic, which counts when steps are small.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from foredraft_drafter.training.team import Team

_MOMENTUM, _MEMORY = 0.9, 0.99
_EPSILON = 1e-12
# The basis is renewed at every tenth step, and more rarely once the gradients have settled.
_RENEWAL_STEPS, _SETTLED_STEPS, _SETTLED_RENEWAL_STEPS = 10, 1000, 50
_WEIGHT_DECAY = 0.02
# These write to the residual stream. Every matrix is rotated on its side of that stream.
_WRITERS = ("o_proj.weight", "down_proj.weight")


class Soap:
    """Vectors get plain Adam. `state` is the same in every process of the team."""

    def __init__(self, weights: Mapping[str, Tensor], team: Team) -> None:
        self._weights = weights
        self._team = team
        self.state: dict[str, Tensor] = {}
        for name, weight in weights.items():
            facing = self._facing(name, weight)
            self.state[f"{name}.mean"] = weight.new_zeros(facing.shape)
            self.state[f"{name}.square"] = weight.new_zeros(facing.shape)
            if weight.ndim == 2:
                self.state[f"{name}.basis"] = torch.eye(facing.shape[1], device=weight.device)
                self.state[f"{name}.covariance"] = torch.zeros_like(self.state[f"{name}.basis"])

    @staticmethod
    def _facing(name: str, tensor: Tensor) -> Tensor:
        """A view whose last dimension is the rotated one."""
        return tensor.T if name.endswith(_WRITERS) else tensor

    @torch.no_grad()
    def step(self, step: int, matrix_rate: float, vector_rate: float) -> None:
        """Steps count from 0."""
        self._watch(step)
        correction = (1 - _MEMORY ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
        for name, weight in self._weights.items():
            assert weight.grad is not None
            gradient, basis = self._facing(name, weight.grad), self.state.get(f"{name}.basis")
            gradient = gradient if basis is None else gradient @ basis
            mean = self.state[f"{name}.mean"].lerp_(gradient, 1 - _MOMENTUM)
            square = (
                self.state[f"{name}.square"].mul_(_MEMORY).addcmul_(gradient, gradient, value=1 - _MEMORY)
            )
            update = mean / square.sqrt().add_(_EPSILON)
            if basis is None:
                weight.sub_(update, alpha=vector_rate * correction)
            else:
                decay = 1 - matrix_rate * _WEIGHT_DECAY
                self._facing(name, weight).addmm_(
                    update, basis.T, beta=decay, alpha=-matrix_rate * correction
                )

    def _watch(self, step: int) -> None:
        interval = _RENEWAL_STEPS if step < _SETTLED_STEPS else _SETTLED_RENEWAL_STEPS
        early = step < 4
        if step % 2 and not early:
            return
        matrices = [name for name, weight in self._weights.items() if weight.ndim == 2]
        for name in matrices:
            gradient = self._weights[name].grad
            assert gradient is not None
            gradient = self._facing(name, gradient)
            self.state[f"{name}.covariance"].addmm_(gradient.T, gradient, beta=0.95, alpha=0.05)
        if step % interval and not early:
            return
        for name in self._team.share(matrices):
            self._renew(name, afresh=step == 0)
        for index, name in enumerate(matrices):
            for part in ("basis", "mean", "square"):
                self._team.copy_from(index % self._team.size, self.state[f"{name}.{part}"])

    def _renew(self, name: str, *, afresh: bool) -> None:
        basis, covariance, mean, square = (
            self.state[f"{name}.{part}"] for part in ("basis", "covariance", "mean", "square")
        )
        if afresh:
            basis.copy_(torch.linalg.eigh(covariance.double()).eigenvectors.flip(1))
            return
        # One power iteration keeps each direction near its old self, so that Adam's averages stay valid.
        pushed = covariance @ basis
        order = (basis * pushed).sum(dim=0).argsort(descending=True)
        renewed = torch.linalg.qr(pushed[:, order]).Q
        mean.copy_(mean @ (basis.T @ renewed))
        square.copy_(square[:, order])
        basis.copy_(renewed)
