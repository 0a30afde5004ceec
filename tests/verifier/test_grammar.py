"""Grammars under speculation, in a verifier that is stepped by hand."""

import json
import random
import threading
from unittest import mock

import pytest
import torch

from foredraft import InvalidRequestError
from foredraft_common.grammars import Grammars
from foredraft_common.model_files import locate, read_tokenizer
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.proposer import Draft
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_router.outputs.formats import Reasoning, ReplyStyle
from foredraft_router.structured_output.grammar import write_grammar
from foredraft_verifier import constraint
from foredraft_verifier.constraint import Constraint
from foredraft_verifier.masks import MaskThreads
from support.processes import SMALL
from support.rig import Double, Rig, hostile_drafter, perfect_drafter
from support.tiny_models import EOS, save_model

PARAMS = {"temperature": 1, "seed": 5, "end_token_ids": frozenset([EOS])}
OBJECT = r'"{\"key\": \"" /[a-z]{12}/ "\", \"n\": " /[0-9]{3}/ "}"'


def allows(mask, token):
    return mask[token // 8] >> token % 8 & 1


def text_of(folder, result):
    return read_tokenizer(folder).decode(result.tokens)


def test_a_mask_bans_the_same_tokens_on_both_back_ends_and_leaves_logprobs_alone():
    generator, logits = random.Random(0), torch.randn(1, 259, generator=torch.manual_seed(0)) * 3
    for seed in range(200):
        allowed = generator.sample(range(259), generator.choice([1, 3, 200]))
        mask = sum(1 << token for token in allowed).to_bytes(36, "little")
        params = SamplingParams(
            seed=seed, top_k=seed % 3, top_p=generator.choice([0.5, 1]), logit_bias={7: 100}
        )
        sampler_input = SamplingMetadata(0, SequenceData([5], 1, params, b""), logprobs=1, allowed=mask)
        (ours,), (oracle,) = (
            backend.sample(logits, [sampler_input]) for backend in (CpuBackend(), ReferenceBackend())
        )
        assert ours.token == oracle.token and ours.token in allowed
        assert ours.top_logprobs[0][0] == logits.argmax()


def test_forced_tokens_are_drafts_that_need_no_drafter(target):
    plain = Rig(target, k=0).generate([5], 99, grammar=f"start: {OBJECT}", **PARAMS)
    rig = Rig(target, k=16)
    fast = rig.generate([5], 99, grammar=f"start: {OBJECT}", **PARAMS)
    assert json.loads(text_of(target, plain)).keys() == {"key", "n"}
    assert fast.tokens == plain.tokens and torch.equal(fast.kv, plain.kv)
    assert fast.accepted == fast.drafted == len('{"key": "", "n": }')


@pytest.mark.parametrize("drafter", [perfect_drafter, hostile_drafter])
def test_one_draft_can_hold_the_end_of_reasoning_and_the_opening_brace(target, drafter):
    grammar = write_grammar(ReplyStyle(Reasoning.BEGUN), OBJECT, [], lambda spelling: None)
    ids = read_tokenizer(target).encode("ab</think>").ids

    def answer(**rig):
        built = Rig(target, **rig)
        result = built.submit([5], 99, grammar=grammar, logit_bias={ids[-1]: 100}, **PARAMS)
        # As if the reasoning had been written so far, and read.
        result.request.seq_data.tokens += ids[:-1]
        built.finish()
        return result

    plain = answer(k=0)
    fast = answer(k=8, model=drafter([5, *ids[:-1], *plain.tokens]))
    assert text_of(target, plain).startswith('>\n\n{"key": "')
    assert fast.tokens == plain.tokens and torch.equal(fast.kv, plain.kv)
    assert fast.accepted > 15


def test_an_illegal_third_token_is_an_ordinary_rejection(target):
    grammar, illegal = "start: /[a-z]{40}/", read_tokenizer(target).encode("7").ids[0]
    plain = Rig(target, k=0).generate([5], 99, grammar=grammar, **PARAMS)

    def draft(request):
        future = plain.tokens[request.seq_data.output_length :]
        return Draft.chain([*future[:2], illegal, *future[3:5]], [1] * 5) if len(future) > 5 else Draft()

    fast = Rig(target, k=5, model=Double(draft)).generate([5], 99, grammar=grammar, **PARAMS)
    assert fast.tokens == plain.tokens
    assert {(step.drafted, step.accepted) for step in fast.steps[1:10]} == {(2, 2)}


def test_a_mask_does_not_depend_on_the_drafts_that_were_masked_before():
    """It takes tokens of several bytes, which open an array or an object and a string at once."""
    folder, generator = locate(SMALL, weights=False), random.Random(0)
    grammars, encode = Grammars(folder), read_tokenizer(folder).encode
    tokenizer, grammar = grammars.tokenizer(49152, [2]), 'start: %json {"type": "object"}'
    pieces = [
        encode(text).ids[0] for text in ('{"', "a", '":', ' ["', ' {"', '",', '"]', '"}', ' "', "1", "}")
    ]

    threads = MaskThreads(49152)
    threads.start_step(600)

    def fresh(tokens):
        return Constraint(
            grammars.matcher(tokenizer, grammar, b""),
            SequenceData([5, *tokens], 1, SamplingParams(), b""),
            threads,
        )

    for _ in range(40):
        walked = fresh([])
        output = walked._seq_data.tokens
        while len(output) < 12 and (legal := [one for one in pieces if allows(walked.mask(()), one)]):
            for token in generator.sample(legal, len(legal)):
                assert walked.mask((token,)) == fresh([*output[1:], token]).mask(())
            output.append(generator.choice(legal))
            assert walked.mask(()) == fresh(output[1:]).mask(())


def test_a_grammar_that_leads_nowhere_ends_its_own_request_only(target):
    rig = Rig(target)
    lost = rig.submit([5], 99, grammar='start: "ab" loop\nloop: loop "c"', **PARAMS)
    other = rig.submit([6], 30)
    rig.finish()
    assert isinstance(lost.steps[-1], InvalidRequestError)
    assert other.tokens == Rig(target, k=0).generate([6], 30).tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slow_mask_delays_only_its_own_request_and_changes_no_token(target, overlap, monkeypatch):
    rig, gate, grammar = Rig(target, k=8, overlap=overlap), threading.Event(), f"start: {OBJECT}"
    rig.verifier.mask_threads.MIN_WAIT_SECONDS = 0.01
    slow = rig.submit([5], 99, grammar=grammar, tenant="slow", **PARAMS)
    submit = rig.verifier.mask_threads.submit

    def gated(tenant, work, **options):
        def late():
            assert gate.wait(60)
            done = work()
            return done if isinstance(done, list) else done._replace(cpu_seconds=0.1)

        return submit(
            tenant,
            late if tenant == "slow" and slow.request.seq_data.output_length >= 3 else work,
            **options,
        )

    slow.request.speculation = "off"
    monkeypatch.setattr(rig.verifier.mask_threads, "submit", gated)
    other = rig.submit([6], 99, grammar=grammar, tenant="other", **PARAMS)
    while not (other.steps and other.steps[-1].finish_reason):
        rig.verifier.step()
    assert len(slow.tokens) == 3
    gate.set()
    rig.finish()
    assert slow.tokens == Rig(target, k=0).generate([5], 99, grammar=grammar, **PARAMS).tokens
    assert other.tokens == Rig(target, k=0).generate([6], 99, grammar=grammar, **PARAMS).tokens


def test_a_batchs_masks_are_computed_together_and_a_late_batch_is_taken_apart(tmp_path, monkeypatch):
    # Like real vocabularies, it fills whole words of a mask.
    target = save_model(tmp_path, vocab_size=288)
    grammar, gate = f"start: {OBJECT}", threading.Event()
    plain = [Rig(target, k=0).generate([at], 99, grammar=grammar, **PARAMS) for at in range(5, 13)]
    rig = Rig(target, k=8, model=perfect_drafter(*(one.request.seq_data.tokens for one in plain)))
    results = [rig.submit([at], 99, grammar=grammar, **PARAMS) for at in range(5, 13)]
    sizes, advance_many = [], constraint.advance_many

    def noting(jobs, mask_bytes):
        sizes.append(len(jobs))
        return advance_many(jobs, mask_bytes)

    with mock.patch.object(constraint, "advance_one", side_effect=AssertionError):
        monkeypatch.setattr(constraint, "advance_many", noting)
        rig.verifier.step(), rig.verifier.step()
    assert (set(sizes), [one.accepted for one in results]) == ({8}, [16] * 8)

    rig.verifier.mask_threads.MIN_WAIT_SECONDS = 0.01
    monkeypatch.setattr(constraint, "advance_many", lambda *given: gate.wait(60))
    rig.finish()
    gate.set()
    assert [one.tokens for one in results] == [one.tokens for one in plain]
