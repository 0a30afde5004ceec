"""Messages and tensors between the verifier and its ranks. It is always Gloo: the verifier needs no GPU."""

from collections.abc import Mapping
from datetime import timedelta

import torch

from foredraft_verifier.ranks.groups import STEP_TIMEOUT, join_group, reach_store

# A receiver must know a size in advance. So a message starts with a frame that holds its length and, most
# often, all of it.
_FRAME_BYTES = 4096
_LENGTH_BYTES = 8
_ROOM = _FRAME_BYTES - _LENGTH_BYTES
# Gloo has no endless wait, and a timeout closes the connection. The wait also ends if the peer does.
_IDLE_TIMEOUT = timedelta(days=36500)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Link:
    """The ranks are members `0` to `ranks - 1`, and the verifier is member `ranks`. For one thread."""

    def __init__(self, name: str, store_address: str, member: int, ranks: int, host: str) -> None:
        self._group = join_group(
            reach_store(store_address), name, member, ranks + 1, host, torch.device("cpu")
        )

    def send(self, messages: Mapping[int, bytes]) -> None:
        frames = {
            member: (len(message).to_bytes(_LENGTH_BYTES) + message[:_ROOM]).ljust(_FRAME_BYTES, b"\0")
            for member, message in messages.items()
        }
        self.send_tensors({member: _as_tensor(frame) for member, frame in frames.items()})
        self.send_tensors({to: _as_tensor(one[_ROOM:]) for to, one in messages.items() if len(one) > _ROOM})

    def receive(self, member: int, *, idle: bool = False) -> bytes:
        frame = torch.empty(_FRAME_BYTES, dtype=torch.uint8)
        self._group.recv([frame], member, 0).wait(_IDLE_TIMEOUT if idle else STEP_TIMEOUT)
        data = frame.numpy().tobytes()
        length = int.from_bytes(data[:_LENGTH_BYTES])
        rest = torch.empty(max(0, length - _ROOM), dtype=torch.uint8)
        self.receive_tensors({member: rest})
        return data[_LENGTH_BYTES : _LENGTH_BYTES + length] + rest.numpy().tobytes()

    def send_tensors(self, tensors: Mapping[int, torch.Tensor]) -> None:
        ready = {member: tensor.cpu().contiguous() for member, tensor in tensors.items() if tensor.numel()}
        for work in [self._group.send([tensor], member, 0) for member, tensor in ready.items()]:
            work.wait(STEP_TIMEOUT)

    def receive_tensors(self, into: Mapping[int, torch.Tensor]) -> None:
        for work in [self._group.recv([one], member, 0) for member, one in into.items() if one.numel()]:
            work.wait(STEP_TIMEOUT)
