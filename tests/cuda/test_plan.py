"""The plan, read back as the attention kernel reads it."""

import random
from collections import defaultdict

import pytest

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.plan import Limits, make_plan
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE, blocks_for

SPLIT = layout.SPLIT.value


def field(words, row, name):
    return words[layout.HEADER.value + row * layout.RECORD.value + name.value]


def slots_by_part(words):
    """For each part that is written, its row and the slots that it sums."""
    count, units = words[layout.UNITS.value], words[layout.UNITS_AT.value]
    parts = {}
    for group, split in zip(words[units : units + count], words[units + count :], strict=True):
        rows, table, leading, tail, end, lowest, folded = words[group : group + layout.GROUP_ROWS.value]
        members = words[group + layout.GROUP_ROWS.value :][:rows]
        assert lowest == min(field(words, row, layout.INDEX) for row in members)
        for row in members:
            keys = range(
                split * SPLIT, min(max(split + 1, folded) * SPLIT, end, field(words, row, layout.INDEX) + 1)
            )
            part = field(words, row, layout.FIRST_PART) + max(split - folded + 1, 0)
            if keys:
                assert part not in parts
                parts[part] = (
                    row,
                    [
                        words[table + key // BLOCK_SIZE] * BLOCK_SIZE + key % BLOCK_SIZE
                        if key < leading
                        else words[tail + key - leading]
                        for key in keys
                    ],
                )
    return parts


def random_segment(generator):
    nodes, start = generator.randint(1, 40), generator.choice([0, 3, 240, 255, 256, 500, 1010])
    parents = [generator.choice([node - 1] * 3 + [generator.randrange(-1, node)]) for node in range(nodes)]
    rows = generator.choice([nodes, generator.randint(1, nodes)])
    blocks = generator.sample(range(1000), blocks_for(start + nodes))
    chain = rows == nodes and generator.random() < 0.3
    return Segment([1] * rows, blocks, start, start, generator.randint(0, rows), () if chain else parents)


def seen_slots(segment):
    paths = defaultdict(list)
    for node, parent in enumerate(segment.parents or range(-1, len(segment.tokens) - 1)):
        paths[node] = [*paths[parent], segment.start + node]
    del paths[-1]
    places = [[*range(segment.start), *path] for path in paths.values()][-len(segment.tokens) :]
    return [[segment.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in row] for row in places]


def test_each_row_reads_exactly_its_own_path_in_order_whatever_the_limits():
    generator = random.Random(0)
    for _ in range(150):
        segments = [random_segment(generator) for _ in range(generator.randint(1, 3))]
        limits = Limits(2, 1000, *(generator.choice(some) for some in ([1, 7, 16], [0, 30, 9999], [1, 9])))
        expected = [slots for segment in segments for slots in seen_slots(segment)]
        plan = make_plan(segments, len(expected) + 1, limits)
        words = plan.words.tolist()
        parts = slots_by_part(words)
        assert sorted(parts) == list(range(plan.parts))
        for row, slots in enumerate(expected):
            first = field(words, row, layout.FIRST_PART)
            ours = [parts[first + part] for part in range(field(words, row, layout.PARTS))]
            assert {owner for owner, _ in ours} == {row}
            assert [slot for _, read in ours for slot in read] == slots
            # Merging is not associative, so only the first part may hold several splits.
            assert all(len(read) <= SPLIT for _, read in ours[1:])
            assert field(words, row, layout.SLOT) == slots[-1]
        assert [field(words, len(expected), name) for name in (layout.SLOT, layout.PARTS)] == [-1, 0]


def test_a_long_context_is_spread_over_programs_and_a_tree_shares_its_prefix():
    limits = Limits(2, 1000, group_rows=16, spare_parts=9999, filling_groups=12)

    def units(rows, parents=()):
        segment = Segment([1] * rows, range(1000), 40 * SPLIT, 0, 1, parents)
        return int(make_plan([segment], rows, limits).words[layout.UNITS.value])

    assert units(1) == units(16) == 41
    assert units(4, [-1, 0, 0, 0]) == 40 + 3
    assert units(256) == 16


@pytest.mark.parametrize(
    ("segment", "problem"),
    [
        (Segment([259], [0], 0, 0, 1), "outside the vocabulary"),
        (Segment([3], [8], 0, 0, 1), "outside the KV cache"),
        (Segment([3], [-1], 0, 0, 1), "outside the KV cache"),
        (Segment([3], [0], 16, 16, 1), "no block"),
        (Segment([3], [0], 0, 0, 2), "more outputs than rows"),
        (Segment([3, 4], [0], 0, 0, 2, [-1]), "needs a parent"),
        (Segment([3, 4], [0], 0, 0, 2, [1, 0]), "before its children"),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(segment, problem):
    with pytest.raises(ValueError, match=problem):
        make_plan([segment], 2, Limits(259, 8, 16, 0, 1))
