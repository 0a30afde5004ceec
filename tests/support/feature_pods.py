"""Verifiers that keep features, and drafters that record the features that they are given."""

from dataclasses import replace

import torch

from foredraft.model_files import tokenizer_hash
from foredraft_drafter.feature_drafter import FeatureDrafter
from foredraft_drafter.features.loading import load_feature_proposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.feature_spec import read_feature_spec
from foredraft_engine.feature_wire import read_terms
from foredraft_kv.transfer.parcels import Parcels
from foredraft_verifier.feature_feed import FeatureOffer
from foredraft_verifier.remote_proposer import RemoteProposer
from support.rig import PatientController, Rig


class _Recorded:
    def __init__(self, request, seen):
        self._request, self._seen = request, seen

    @property
    def count(self):
        return self._request.features.count

    def read(self, start, stop):
        rows, tokens = self._request.features.read(start, stop), self._request.transcript.tokens
        for end, row in enumerate(rows.view(torch.uint8).numpy(), start + 1):
            self._seen.setdefault(hash(tuple(tokens[:end])), []).append(row.tobytes())
        return rows


class Pair:
    """A target and a drafter that reads its features."""

    def __init__(self, target, drafter):
        self.target, self.drafter = target, drafter
        self.spec = read_feature_spec(drafter, ModelConfig.read(target))
        self.terms = read_terms(self.spec, target)

    def proposer(self, cache_tokens=4096):
        """Its `seen` has the bits of each sequence's last feature, once for each time they were taken in."""
        made = load_feature_proposer(self.drafter, self.target, CpuBackend(int8=True), cache_tokens)
        made.seen, read_ahead, propose_batches = {}, made.read_ahead, made.propose_batches

        def recorded(requests):
            return [replace(one, features=_Recorded(one, made.seen)) for one in requests]

        made.read_ahead = lambda requests: read_ahead(recorded(requests))
        made.propose_batches = lambda batches: propose_batches(
            [replace(one, requests=recorded(one.requests)) for one in batches]
        )
        return made

    def serve_drafter(self, servers, **options):
        """Returns the proposer, with its `address`."""
        made = self.proposer(**options)
        made.address = servers.drafter(FeatureDrafter(made, self.target))
        return made

    def rig(self, proposer=None, k=3, **options):
        """Without a proposer of its own it asks remote drafters, and has their `parcels`."""
        parcels = Parcels()
        model = proposer or RemoteProposer(
            tokenizer_hash(self.target), offer=FeatureOffer(self.terms, parcels)
        )
        rig = Rig(
            self.target, model=model, features=self.spec, **{"controller": PatientController(k)} | options
        )
        rig.parcels = parcels
        return rig

    def serve_verifier(self, servers, redis=None, *, prefill_only=False, **options):
        """Returns the rig, with its `address` and a way to `count`."""
        rig = self.rig(**options).slowed(0)
        rig.address = servers.verifier(rig, redis, parcels=rig.parcels, prefill_only=prefill_only)
        rig.count = lambda name, **labels: servers.metrics(rig.address)(name, **labels)
        return rig
