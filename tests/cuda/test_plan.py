"""The plan, read back as the attention kernel reads it."""

import random
from collections import defaultdict

import pytest

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.plan import Limits, Pattern, make_plan
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE, blocks_for

SPLIT = layout.SPLIT.value
# The window group's blocks are the full group's, plus this much for each part.
APART = 1000


def index_of(words, row):
    return words[layout.HEADER.value + row * layout.RECORD.value + layout.INDEX.value]


def entry(words, pattern, name):
    return words[layout.FIRST_PATTERN.value + pattern * layout.PATTERN.value + name.value]


def own_parts(words, pattern, row):
    first, count = words[entry(words, pattern, layout.PARTS_AT) + 2 * row :][:2]
    return range(first, first + count)


def slots_by_part(words, pattern, window, cache_part, cache_parts):
    """For each part that is written, its row and the slots that it sums."""
    count, units = entry(words, pattern, layout.UNITS), entry(words, pattern, layout.UNITS_AT)
    parts = {}
    for group, split in zip(words[units : units + count], words[units + count :][:count], strict=True):
        rows, table, leading, tail, end, lowest, folded = words[group : group + layout.GROUP_ROWS.value]
        members = words[group + layout.GROUP_ROWS.value :][:rows]
        assert lowest == min(index_of(words, row) for row in members)
        for row in members:
            index = index_of(words, row)
            oldest = index + 1 - window if window else 0
            keys = range(max(split * SPLIT, oldest), min(max(split + 1, folded) * SPLIT, end, index + 1))
            part = own_parts(words, pattern, row).start + max(split - folded + 1, 0)
            if index >= split * SPLIT:
                assert part not in parts
                parts[part] = (
                    row,
                    [
                        words[table + key // BLOCK_SIZE * cache_parts + cache_part] * BLOCK_SIZE
                        + key % BLOCK_SIZE
                        if key < leading
                        else words[tail + (key - leading) * cache_parts + cache_part]
                        for key in keys
                    ],
                )
    return parts


def random_segment(generator, window):
    nodes, start = generator.randint(1, 40), generator.choice([0, 3, 240, 255, 256, 500, 1010])
    parents = [generator.choice([node - 1] * 3 + [generator.randrange(-1, node)]) for node in range(nodes)]
    rows = generator.choice([nodes, generator.randint(1, nodes)])
    blocks = generator.sample(range(APART), blocks_for(start + nodes))
    chain = rows == nodes and generator.random() < 0.3
    first = generator.randint(0, max(start + 1 - window, 0) // BLOCK_SIZE)
    kept = [block + APART * part for block in blocks[first:] for part in (1, 2)]
    outputs = generator.randint(0, rows)
    return Segment([1] * rows, blocks, start, start, outputs, () if chain else parents, 0, kept, first)


def seen_slots(segment):
    paths = defaultdict(list)
    for node, parent in enumerate(segment.parents or range(-1, len(segment.tokens) - 1)):
        paths[node] = [*paths[parent], segment.start + node]
    del paths[-1]
    places = [[*range(segment.start), *path] for path in paths.values()][-len(segment.tokens) :]
    return [[segment.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in row] for row in places]


def test_each_row_reads_exactly_its_own_path_in_order_whatever_the_limits():
    generator = random.Random(0)
    for _ in range(100):
        window = generator.choice([1, 5, 250, 600])
        segments = [random_segment(generator, window) for _ in range(generator.randint(1, 3))]
        patterns = tuple(
            Pattern(*(generator.choice(some) for some in ([1, 7, 16], [0, 30, 9999], [1, 9])), *reach)
            for reach in ((0, False), (window, False), (window, True))
        )
        expected = [slots for segment in segments for slots in seen_slots(segment)]
        plan = make_plan(segments, len(expected) + 1, Limits(2, 3 * APART, patterns, 0, True, window, 2))
        words = plan.words.tolist()
        for at, pattern in enumerate(patterns):
            parts = slots_by_part(words, at, pattern.window, *((1, 2) if pattern.in_window_group else (0, 1)))
            moved = 2 * APART * BLOCK_SIZE * pattern.in_window_group
            assert sorted(parts) == list(range(plan.parts[at]))
            for row, slots in enumerate(expected):
                ours = [parts[part] for part in own_parts(words, at, row)]
                assert {owner for owner, _ in ours} == {row}
                assert [slot - moved for _, read in ours for slot in read] == slots[-pattern.window :]
                # Merging is not associative, so only the first part may hold several splits.
                assert all(len(read) <= SPLIT for _, read in ours[1:])
            assert not own_parts(words, at, len(expected))
        stored = [slots[-1] + table * APART * BLOCK_SIZE for slots in expected for table in range(3)]
        assert words[words[layout.SLOTS_AT.value] :][: len(stored) + 3] == [*stored, -1, -1, -1]


def test_a_long_context_is_spread_over_programs_and_a_tree_shares_its_prefix():
    limits = Limits(2, 1000, (Pattern(group_rows=16, spare_parts=9999, filling_groups=12),))

    def units(rows, parents=()):
        segment = Segment([1] * rows, range(1000), 40 * SPLIT, 0, 1, parents)
        return int(entry(make_plan([segment], rows, limits).words, 0, layout.UNITS))

    assert units(1) == units(16) == 41
    assert units(4, [-1, 0, 0, 0]) == 40 + 3
    assert units(256) == 16


def test_a_window_layers_work_does_not_grow_with_the_context():
    limits = Limits(2, 1000, (Pattern(16, 9999, 12, SPLIT, True),), full=False, window=SPLIT, window_parts=1)

    def work(splits):
        first = (splits - 1) * SPLIT // BLOCK_SIZE
        segment = Segment([1] * 4, (), splits * SPLIT, 0, 1, [-1, 0, 0, 0], 0, range(17), first)
        plan = make_plan([segment], 4, limits)
        return len(plan.words), int(entry(plan.words, 0, layout.UNITS)), plan.parts

    assert work(2) == work(400)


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
        make_plan([segment], 2, Limits(259, 8, (Pattern(16, 0, 1),)))
