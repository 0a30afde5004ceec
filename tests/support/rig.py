"""A verifier in this process, stepped by hand, that records the logits and the KV behind every token."""

import random
import time
from dataclasses import dataclass, field

import torch

from foredraft_common.grammars import Grammars
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.draft_model.proposer import DraftModelProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.lora import read_weights
from foredraft_engine.proposer import Draft
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step_costs import StepCosts
from foredraft_kv.keys import adapter_scope
from foredraft_kv.saving_points import NO_ANCHORS
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import LoadedAdapter, Request
from foredraft_verifier.serving.messages import read_constraint
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier
from support.group_bytes import GroupBytes
from support.slots import read_slots

# Free rows, as on a real model, so that the controller verifies wide trees.
MEMORY_BOUND = {1: 0.1, 24: 0.1, 48: 0.2}


class SteadyCosts(StepCosts):
    """Ignores measurements, so that no test depends on timing."""

    def __init__(self, seconds_by_rows, experts=None):
        super().__init__(seconds_by_rows, experts)
        self.record = lambda rows, seconds: None


class PatientController(FixedController):
    """Waits out a stalled drafter, so that counts of drafts do not depend on timing."""

    _WAIT_SECONDS = 20.0


def random_tokens(count, seed=0, vocab_size=259):
    generator = random.Random(seed)
    return [generator.randrange(3, vocab_size) for _ in range(count)]


def draft_model(folder, blocks=256, costs=None, **backend):
    return DraftModelProposer(Runner(folder, CpuBackend(int8=True, **backend), blocks), costs)


class RecordingRunner(Runner):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        # The bits of the logits that followed each sequence of tokens, once for each time computed.
        self.logits = {}
        # Those of the verifier's step, in the order of its segments.
        self.sequences = []
        self.group_bytes = (
            GroupBytes(self.executable, self.config.cache) if self.config.cache.window else None
        )

    def recorded_forward(self, segments, sampler_inputs):
        logits = self.forward(segments)
        rows = iter(logits.numpy())
        for seq_data, segment in zip(self.sequences, segments, strict=False):
            known, paths = tuple(seq_data.tokens[: segment.position]), {-1: ()}
            parents = segment.parents or range(-1, len(segment.tokens) - 1)
            for node, (token, parent) in enumerate(zip(segment.tokens, parents, strict=True)):
                paths[node] = (*paths[parent], token)
                if node >= len(segment.tokens) - segment.outputs:
                    self.logits.setdefault(known + paths[node], set()).add(next(rows).tobytes())
        self.sequences = []
        return logits

    def execute(self, segments, sampler_inputs):
        return self.backend.sample(self.recorded_forward(segments, sampler_inputs), sampler_inputs)

    def stored(self, blocks, count):
        return read_slots(self.executable, blocks, count).view(torch.int16)


@dataclass
class Result:
    request: Request = None
    steps: list = field(default_factory=list)
    kv: torch.Tensor = None
    # That of a model with recurrent layers, after all tokens but the last.
    state: torch.Tensor = None

    @property
    def samples(self):
        """The tokens with their log probabilities, which must have been asked for."""
        samples = [sample for step in self.steps for sample in step.logprobs]
        assert [sample.token for sample in samples] == self.tokens
        return samples

    @property
    def tokens(self):
        return [token for step in self.steps for token in step.tokens]

    @property
    def accepted(self):
        return sum(step.accepted for step in self.steps)

    @property
    def drafted(self):
        return sum(step.drafted for step in self.steps)


class Rig:
    def __init__(
        self,
        folder,
        *,
        model=None,
        lookup=None,
        k=4,
        controller=None,
        blocks=256,
        step_tokens=256,
        overlap=False,
        max_outputs=None,
        budget=None,
        hidden_states=None,
        lora=None,
        **backend,
    ):
        self.runner = RecordingRunner(
            folder, CpuBackend(**backend), blocks, budget=budget, hidden_states=hidden_states, lora=lora
        )
        self.runner.on_gpu |= overlap
        self.grammars, self.metrics = Grammars(folder), VerifierMetrics()
        vocab_size = self.runner.config.vocab_size
        speculator = Speculator(
            controller or FixedController(k), vocab_size, lookup, model, self.metrics, max_outputs
        )
        self.verifier = Verifier(self.runner, speculator, step_tokens, 64, self.metrics)
        # So that counts of drafts do not depend on timing.
        self.verifier.mask_threads.MIN_WAIT_SECONDS = 20
        self.scheduler = self.verifier.scheduler
        self._results, self._pause = {}, None
        # With windows or recurrent layers, those of the latest request to end, even if a router sent it.
        self.last_kv = self.last_state = None
        plan, remove = self.scheduler.plan, self.scheduler.remove

        def plan_and_note():
            rows = plan()
            self.runner.sequences = [request.seq_data for request in rows]
            return rows

        def keep_kv_and_remove(request):
            ended = not request.room or request.seq_data.tokens[-1] in request.seq_data.params.end_token_ids
            if ended and not request.table.is_empty:
                count = len(request.seq_data.tokens) - 1 - request.evicted
                if state := request.table.state:
                    self.last_state = self.runner.executable.read_blocks(state.current).cpu()
                    self._results.get(request, Result()).state = self.last_state
                if request.table.window:
                    kv = self.last_kv = self.runner.group_bytes.read(request.table, count)
                else:
                    kv = self.runner.stored(request.table.blocks, count) if request in self._results else None
                self._results.get(request, Result()).kv = kv
            remove(request)

        self.scheduler.plan, self.scheduler.remove = plan_and_note, keep_kv_and_remove

    def slowed(self, seconds=0.01):
        """Makes answers last, and recomputing dearer than any fetch. A later call sets another pace."""
        if self._pause is None:
            forward = self.runner.forward
            self.runner.forward = lambda segments: time.sleep(self._pause) or forward(segments)
        self._pause = seconds
        self.verifier.prefill_cost.record = lambda tokens, seconds: None
        return self

    def submit(
        self,
        prompt,
        max_tokens,
        *,
        scope=b"",
        logprobs=None,
        drafter="",
        grammar="",
        batch=False,
        tenant="",
        prompt_logprobs=None,
        adapter=None,
        anchors=NO_ANCHORS,
        **params,
    ):
        """`adapter` is a folder."""
        result = Result()
        if adapter:
            found, weights = read_weights(str(adapter), self.runner.config, self.runner.lora.max_rank)
            adapter = LoadedAdapter(found.digest, 0, self.runner.pack_adapter(weights))
            scope = adapter_scope(scope, found.digest)
        seq_data = SequenceData(
            list(prompt), len(prompt), SamplingParams(**{"temperature": 0} | params), scope
        )
        result.request = Request(
            seq_data,
            max_tokens,
            result.steps.append,
            logprobs,
            drafter=drafter,
            low_priority=batch,
            tenant=tenant,
            prompt_logprobs=prompt_logprobs,
            adapter=adapter,
            anchors=anchors,
        )
        if grammar:
            result.request.constraint = read_constraint(
                grammar, result.request, self.runner, self.grammars, self.verifier.mask_threads
            )
        self._results[result.request] = result
        self.verifier.add(result.request)
        return result

    def finish(self):
        while self.verifier.step():
            pass
        assert len(self.scheduler) == 0
        assert self.scheduler.pool.used == 0

    def generate(self, prompt, max_tokens, **settings):
        result = self.submit(prompt, max_tokens, **settings)
        self.finish()
        return result


def assert_identical(rig, result, plain_rig, plain):
    assert result.tokens == plain.tokens
    assert torch.equal(result.kv, plain.kv)
    assert not rig.runner.config.recurrent or torch.equal(result.state, plain.state)
    sequence = result.request.seq_data
    for length in range(sequence.prompt_length, len(sequence.tokens)):
        key = tuple(sequence.tokens[:length])
        assert rig.runner.logits[key] == plain_rig.runner.logits[key]
        assert len(rig.runner.logits[key]) == 1


def peak_blocks(rig):
    """Returns a list whose one number follows the most blocks ever held, within steps too."""
    pool, peak = rig.scheduler.pool, [0]
    allocate = pool.allocate

    def counting():
        block = allocate()
        peak[0] = max(peak[0], pool.used)
        return block

    pool.allocate = counting
    return peak


class Double:
    """A proposer whose `draft(request)` a test supplies."""

    def __init__(self, draft):
        self.draft = draft

    def prefetch(self, requests):
        pass

    def propose(self, requests, draft_budget):
        return [self.draft(request) for request in requests]

    def release(self, request_id):
        pass


def _future(request, sequences):
    tokens = request.seq_data.tokens
    return next((one[len(tokens) :] for one in sequences if one[: len(tokens)] == tokens), [])


def perfect_drafter(*sequences):
    """Proposes how the sequence goes on that starts with a request's tokens."""

    def draft(request):
        future = _future(request, sequences)[: request.max_depth]
        return Draft.chain(future, [0.99] * len(future))

    return Double(draft)


def hostile_drafter(*sequences, seed=0):
    """Hides the truth in odd branches of random trees, with ids out of range and malformed drafts."""
    generator = random.Random(seed)

    def draft(request):
        if generator.random() < 0.1:
            return generator.choice(
                [Draft([5, 6], [1, 0], [1, 1]), Draft([5], [], []), Draft([5], [-1], [float("nan")])]
            )
        tree, parent = Draft(), -1
        for token in _future(request, sequences)[: generator.randrange(7)]:
            for _ in range(generator.randrange(3)):
                wrong = tree.add(generator.choice([-1, 2, 259, 2**31 - 1, *range(3, 9)]), parent, 1.0)
                tree.add(token, wrong, generator.random())
            parent = tree.add(token, parent, generator.uniform(0.5, 1))
        return tree

    return Double(draft)
