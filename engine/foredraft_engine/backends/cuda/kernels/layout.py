"""Where things are in a step's plan: one int32 array, which is all that the kernels know of the step.

The array has a header, then a record for each row, then lists that the records point to by offset.
native/batch/cuda_plan.h writes it.
"""

import triton.language as tl

# Keys are read in tiles, and tiles are summed in splits. Both lie at fixed indexes among a row's keys.
SPLIT = tl.constexpr(256)

# The header. A unit of attention is a group and a split: `UNITS` offsets of groups, then as many splits.
UNITS = tl.constexpr(0)
UNITS_AT = tl.constexpr(1)
HEADER = tl.constexpr(8)

# A row's record.
TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)
# -1 for padding, which stores nothing.
SLOT = tl.constexpr(2)
# Its own index among the keys that it sees.
INDEX = tl.constexpr(3)
# Its partial results of attention.
FIRST_PART = tl.constexpr(4)
PARTS = tl.constexpr(5)
# In record `i`, the row that gives output `i`.
OUTPUT = tl.constexpr(6)
# The slot of its LoRA adapter, or 0.
ADAPTER = tl.constexpr(7)
RECORD = tl.constexpr(8)

# A group: rows that read the same keys. The list of its rows follows these fields.
ROW_COUNT = tl.constexpr(0)
# Keys below `LEADING` are found through the block table. The tail lists the slots of those up to `END`.
TABLE_AT = tl.constexpr(1)
LEADING = tl.constexpr(2)
TAIL_AT = tl.constexpr(3)
END = tl.constexpr(4)
LOWEST_INDEX = tl.constexpr(5)
# How many splits the unit of split 0 sums into the rows' first part. Each later one makes a part of its own.
FOLDED = tl.constexpr(6)
GROUP_ROWS = tl.constexpr(7)
