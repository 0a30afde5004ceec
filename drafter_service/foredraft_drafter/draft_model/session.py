"""One request's state in a draft model: its KV blocks and its draft tree. All of it is a cache."""

from collections.abc import Sequence

from foredraft_drafter.draft_model.guess_tree import CandidateTree, Node
from foredraft_drafter.draft_model.lookahead import Lookahead
from foredraft_engine.proposer import DraftBudget
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import Segment
from foredraft_kv.keys import root_key
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable


class Session:
    """The cache holds `computed` committed tokens, then the tree's stored nodes."""

    def __init__(self, seq_data: SequenceData, runner: Runner, pool: BlockPool) -> None:
        self.seq_data = seq_data
        self.table = BlockTable(pool, root_key(runner.fingerprint, seq_data.cache_scope))
        self._runner = runner
        # Set while its prefix is fetched from Redis or a peer. Prefill waits for that.
        self.fetching = False
        self.evict()

    def evict(self) -> None:
        self.table.offload()
        self.table.shrink(0)
        self.computed = 0
        # The tokens up to and including the root. The sequence may have grown since.
        self.length = len(self.seq_data.tokens)
        self.drop_tree()

    def drop_tree(self) -> None:
        self.table.shrink(self.length)
        self.tree = CandidateTree(self.seq_data.tokens[self.length - 1])
        # The nodes that the verifier is probably verifying now. The next root is a child of one.
        self.verifying = {self.tree.root}
        self._lookahead: Lookahead | None = None

    @property
    def uncomputed(self) -> int:
        """The committed tokens before the root that have no KV yet."""
        return self.length - 1 - self.computed

    def follow_sequence(self) -> None:
        tokens = self.seq_data.tokens
        if len(tokens) > self.length:
            self.verifying = set()
        committed, remaining = self.tree.advance(tokens[self.length :])
        self._lookahead = None
        self._runner.keep_nodes(self.table.blocks, self.computed, committed + remaining)
        self.computed += len(committed)
        self.length = len(tokens)
        self.table.publish(tokens, self.computed)
        self.table.shrink(self.length + len(remaining))
        if not self.table.blocks:
            self.computed = self.table.match_prefix(tokens)

    def lookahead(self, draft_budget: DraftBudget) -> Lookahead:
        if not self._lookahead or self._lookahead.draft_budget is not draft_budget:
            self._lookahead = Lookahead(self.tree.root, self.verifying, draft_budget)
        return self._lookahead

    def publish(self) -> None:
        self.table.publish(self.seq_data.tokens, self.computed)
        # Output blocks go to Redis only when the sequence ends, so that copying never slows decoding.
        if self.computed <= self.seq_data.prompt_length:
            self.table.offload()

    def slots_needed(self, new_nodes: int) -> int:
        return self.length - 1 + len(self.tree.stored) + new_nodes

    def schedule(self, count: int, nodes: Sequence[Node] = ()) -> Segment:
        """Schedules `count` uncomputed tokens and, if that is all of them, the expansion of `nodes`."""
        start = self.computed
        tokens = self.seq_data.tokens[start : start + count] + [node.token for node in nodes]
        self.computed += count
        for node in nodes:
            self.tree.store(node)
        parents = list(range(-1, count - 1))
        for node in self.tree.stored:
            parents.append(
                count + node.parent.cache_index
                if node.parent and node.parent.cache_index is not None
                else count - 1
            )
        # A target with a larger, padded vocabulary can produce ids that this model lacks.
        vocab_size = self._runner.config.vocab_size
        known = [token if 0 <= token < vocab_size else 0 for token in tokens]
        return Segment(known, self.table.blocks, start, start, len(nodes), parents)

    def unschedule(self, segment: Segment) -> None:
        """Undoes the latest `schedule`."""
        self.computed = segment.start
        for _ in range(segment.outputs):
            self.tree.stored.pop().cache_index = None
