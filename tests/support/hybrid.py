"""What every fast back end must do with recurrent state. Each scenario compares with plain decoding."""

import itertools
import random
from dataclasses import dataclass, replace

import pytest
import torch

from foredraft_engine.config import ModelConfig
from foredraft_engine.runner import Runner
from foredraft_engine.step import Commit, Segment
from foredraft_kv import BLOCK_SIZE
from support.rig import random_tokens

TOKENS = random_tokens(11)
# The tokens from 4 on follow nodes 1, 3, 4, 6 and 9, which have siblings before and after them.
PARENTS, PATH = [-1, -1, 0, 1, 3, 1, 4, 5, 3, 6], [1, 3, 4, 6, 9]
NODES = [TOKENS[4 + PATH.index(node)] if node in PATH else 200 + node for node in range(len(PARENTS))]
_STATES = 12
# As float32 and as bfloat16, these bytes are NaN.
_STALE = 255


@dataclass
class Request:
    block: int
    state: list[int]
    length: int = 0

    def chain(self, count, target=None, saves=(), tokens=TOKENS):
        start, source = self.length, self.state
        self.length, self.state = start + count, target or source
        states = [*source, *self.state, *itertools.chain(*([rows, *blocks] for rows, blocks in saves))]
        return Segment(tokens[start : self.length], [self.block], start, start, count, states=states)

    def tree(self, target=None):
        states = [*self.state, *(target or self.state)]
        return Segment(NODES, [self.block], self.length, self.length, len(NODES), PARENTS, states=states)


class Hybrid:
    """A model, with the logits and states of `TOKENS` decoded one by one. Its free blocks hold NaN."""

    def __init__(self, folder, backend):
        blocks = _STATES * (ModelConfig.read(folder).with_int8_cache().cache.state_parts + 1)
        self.runner = Runner(folder, backend, blocks)
        self.executable = self.runner.executable
        self._free = list(range(blocks))
        request, self.logits, self.states = self.request(), [], [None]
        for _ in TOKENS:
            self.logits += self.run(request.chain(1))
            self.states.append(self.read(request.state))
        self.logits = torch.cat(self.logits)
        assert self.logits.isfinite().all()

    def reset(self):
        self._free = random.Random(0).sample(range(self.runner.blocks), self.runner.blocks)
        stale = torch.full((self.runner.blocks, self.executable.block_bytes), _STALE, dtype=torch.uint8)
        self.executable.write_blocks(self._free, stale)
        return self

    def state(self):
        return [self._free.pop() for _ in range(self.runner.config.cache.state_parts)]

    def request(self, length=0):
        request = Request(self._free.pop(), self.state())
        if length:
            self.run(request.chain(length))
        return request

    def fork(self, request):
        """Shares its state, and has a copy of its keys."""
        forked = replace(request, block=self._free.pop())
        self.executable.write_blocks([forked.block], self.read([request.block]))
        return forked

    def run(self, *segments):
        logits = self.runner.forward(segments).to("cpu", copy=True)
        return logits.split([one.outputs for one in segments])

    def read(self, blocks):
        return self.executable.read_blocks(blocks).cpu()

    def has_state(self, blocks, length):
        return torch.equal(self.read(blocks), self.states[length])

    def assert_continues(self, request):
        assert self.has_state(request.state, request.length)
        start = request.length
        assert torch.equal(*self.run(request.chain(1)), self.logits[start : start + 1])


def random_tree(seed):
    generator = random.Random(seed)
    reach = generator.choice((2, 5, 40))
    return [generator.randrange(max(-1, node - reach), node) for node in range(generator.randrange(1, 40))]


def any_chunks_give_the_bits_of_decoding(model):
    for chunks in ([11], [4, 7], [5, 1, 5]):
        request = model.request()
        assert torch.equal(torch.cat([model.run(request.chain(one))[0] for one in chunks]), model.logits)
        assert model.has_state(request.state, len(TOKENS))


def states_saved_on_the_way_are_those_of_decoding(model):
    request, saves = model.request(2), [(rows, model.state()) for rows in (1, 2, 6)]
    assert torch.equal(*model.run(request.chain(8, saves=saves)), model.logits[2:10])
    assert model.has_state(request.state, 10)
    for rows, blocks in saves:
        model.assert_continues(replace(model.fork(request), state=blocks, length=2 + rows))


def every_branch_of_a_tree_has_the_logits_of_its_chain(model):
    request = model.request(4)
    (tree,) = model.run(request.tree())
    assert model.has_state(request.state, 4)
    assert torch.equal(tree[PATH], model.logits[4:9])
    for branch in ([0, 2], [1, 5, 7], [1, 3, 8]):
        tokens = TOKENS[:4] + [NODES[node] for node in branch]
        chain = model.fork(request).chain(len(branch), model.state(), tokens=tokens)
        assert torch.equal(tree[branch], *model.run(chain))


def a_commit_advances_each_tree_along_its_own_path(model):
    first, idle = model.request(4), model.request(4)
    shared, targets = [model.fork(idle), model.fork(idle)], [model.state(), model.state()]
    trees = [shared[0].tree(targets[0]), idle.tree(), first.tree(), shared[1].tree(targets[1])]
    model.run(*trees[:2], model.request().chain(2), *trees[2:])
    model.executable.commit_states([1, *PATH[:1], 0, 5, *PATH, 2, *PATH[:2]])
    for blocks, length in ((targets[0], 5), (idle.state, 4), (first.state, 9), (targets[1], 6)):
        assert model.has_state(blocks, length)


def a_step_without_drafts_follows_accepted_drafts(model):
    request = model.request(4)
    model.run(request.tree())
    first = request.block * BLOCK_SIZE + 4
    model.runner.commit(
        Commit([first + node for node in PATH[:3]], range(first, first + 3), state_paths=[3, *PATH[:3]])
    )
    request.length += 3
    model.assert_continues(request)


def a_tree_at_position_zero_ignores_its_source(model):
    request, target = model.request(), model.state()
    model.run(replace(request.tree(target), tokens=TOKENS[:3], parents=[-1, 0, 0], outputs=0))
    model.executable.commit_states([2, 0, 1])
    assert model.has_state(target, 2)


def a_mixed_batch_gives_each_row_its_own_gates(model):
    decoding, drafting, prefilling = model.request(7), model.request(4), model.request()
    decoded, tree, prefill = model.run(decoding.chain(1), drafting.tree(), prefilling.chain(6))
    assert torch.equal(decoded, model.logits[7:8])
    assert torch.equal(tree[PATH], model.logits[4:9])
    assert torch.equal(prefill, model.logits[:6])
    assert model.has_state(decoding.state, 8)
    assert model.has_state(prefilling.state, 6)


def padding_rows_advance_no_state(model):
    """A GPU pads five rows to eight, after a step that had more rows and segments."""
    request, others = model.request(), [model.request() for _ in range(3)]
    model.run(*(one.chain(2) for one in others))
    rest = sorted(set(range(model.runner.blocks)) - {request.block, *request.state})
    before = model.read(rest)
    model.run(request.chain(5))
    assert model.has_state(request.state, 5)
    assert torch.equal(model.read(rest), before)


def a_chunk_under_three_tokens_leaves_a_shared_convolution_state_alone(model):
    request = model.request(4)
    forks = {count: model.fork(request) for count in (1, 2, 3)}
    chunks = model.run(*(one.chain(count, model.state()) for count, one in forks.items()))
    for (count, one), logits in zip(forks.items(), chunks, strict=True):
        assert torch.equal(logits, model.logits[4 : 4 + count])
        assert model.has_state(one.state, 4 + count)
    model.assert_continues(request)


def blocks_that_held_a_state_can_hold_keys_and_then_a_state_again(model):
    old = model.request(5)
    for block in (old.state[0], old.state[-1]):
        assert torch.equal(*model.run(Request(block, model.state()).chain(3)), model.logits[:3])
    request = Request(old.block, old.state[::-1])
    model.run(request.chain(2))
    model.assert_continues(request)


def a_commit_refuses_paths_that_are_not_in_its_trees(model):
    request = model.request(4)
    model.run(request.tree())
    for paths in ([], [1, 3], [2, 1, 2], [1, 10], [1, -1], [-1], [2, 1], [1, 1, 0]):
        with pytest.raises(ValueError, match=r"path|list"):
            model.executable.commit_states(paths)
    model.executable.commit_states([1, 1])
    with pytest.raises(ValueError, match="more paths than trees"):
        model.executable.commit_states([1, 1])
    assert model.has_state(request.state, 5)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        any_chunks_give_the_bits_of_decoding,
        states_saved_on_the_way_are_those_of_decoding,
        every_branch_of_a_tree_has_the_logits_of_its_chain,
        a_commit_advances_each_tree_along_its_own_path,
        a_step_without_drafts_follows_accepted_drafts,
        a_tree_at_position_zero_ignores_its_source,
        a_mixed_batch_gives_each_row_its_own_gates,
        padding_rows_advance_no_state,
        a_chunk_under_three_tokens_leaves_a_shared_convolution_state_alone,
        blocks_that_held_a_state_can_hold_keys_and_then_a_state_again,
        a_commit_refuses_paths_that_are_not_in_its_trees,
    )
}
# Heads of no whole number of tiles, three value heads to a key head, and another width of convolution.
ODD_HEADS = {
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 22,
    "linear_value_head_dim": 41,
    "linear_conv_kernel_dim": 3,
}
