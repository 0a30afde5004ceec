"""Verifiers that keep hidden states, and drafters that record the hidden states that they are given."""

from dataclasses import replace

import torch

from foredraft_common.model_files import tokenizer_hash
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.serving.hidden_state_drafter import HiddenStateDrafter
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import read_hidden_state_spec
from foredraft_engine.hidden_state_wire import read_hidden_state_format
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_verifier.spec_decode.hidden_state_feed import HiddenStateSource
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.rig import PatientController, Rig


class _Recorded:
    def __init__(self, request, seen):
        self._request, self._seen = request, seen

    @property
    def count(self):
        return self._request.hidden_states.count

    def read(self, start, stop):
        rows, tokens = self._request.hidden_states.read(start, stop), self._request.seq_data.tokens
        for end, row in enumerate(rows.view(torch.uint8).numpy(), start + 1):
            self._seen.setdefault(hash(tuple(tokens[:end])), []).append(row.tobytes())
        return rows


class Pair:
    """A target and a drafter that reads its hidden states."""

    def __init__(self, target, drafter):
        self.target, self.drafter = target, drafter
        self.spec = read_hidden_state_spec(drafter, ModelConfig.read(target))
        self.state_format = read_hidden_state_format(self.spec, target)

    def proposer(self, cache_tokens=4096):
        """Its `seen` has the bits of each sequence's last hidden state, once for each time it was read."""
        made = load_hidden_state_proposer(self.drafter, self.target, CpuBackend(int8=True), cache_tokens)
        made.seen, prefetch, propose_batches = {}, made.prefetch, made.propose_batches

        def recorded(requests):
            return [replace(one, hidden_states=_Recorded(one, made.seen)) for one in requests]

        made.prefetch = lambda requests: prefetch(recorded(requests))
        made.propose_batches = lambda batches: propose_batches(
            [replace(one, requests=recorded(one.requests)) for one in batches]
        )
        return made

    def serve_drafter(self, servers, **options):
        """Returns the proposer, with its `address`."""
        made = self.proposer(**options)
        made.address = servers.drafter(HiddenStateDrafter(made, self.target))
        return made

    def rig(self, proposer=None, k=3, **options):
        """Without a proposer of its own it asks remote drafters, and has their `transfer_buffers`."""
        transfer_buffers = TransferBuffers()
        model = proposer or RemoteProposer(
            tokenizer_hash(self.target), source=HiddenStateSource(self.state_format, transfer_buffers)
        )
        rig = Rig(
            self.target,
            model=model,
            hidden_states=self.spec,
            **{"controller": PatientController(k)} | options,
        )
        rig.transfer_buffers = transfer_buffers
        return rig

    def serve_verifier(self, servers, redis=None, *, prefill_only=False, **options):
        """Returns the rig, with its `address` and a way to `count`."""
        rig = self.rig(**options).slowed(0)
        rig.address = servers.verifier(
            rig, redis, transfer_buffers=rig.transfer_buffers, prefill_only=prefill_only
        )
        rig.count = lambda name, **labels: servers.metrics(rig.address)(name, **labels)
        return rig
