"""Where things are in a step's plan: one int32 array, which is all that the kernels know of the step.

The array has a header, then a record for each row, then lists that the records point to by offset.
native/batch/cuda_plan.h writes it.
"""

import triton.language as tl

# Keys are read in tiles, and tiles are summed in splits. Both lie at fixed indexes among a row's keys.
SPLIT = tl.constexpr(256)

# The header begins with the counts of rows and of outputs that are not padding.
ROWS = tl.constexpr(0)
OUTPUTS = tl.constexpr(1)
# The block tables are the full group's, if there is one, and one for each part of the window group.
TABLES = tl.constexpr(2)
# Where the rows are stored, as `[row, table]`. Padding has -1.
SLOTS_AT = tl.constexpr(3)
# Then comes an entry for each pattern of attention.
FIRST_PATTERN = tl.constexpr(4)
HEADER = tl.constexpr(32)

# A pattern's entry. A unit of attention is a group and a split: `UNITS` offsets of groups, then their splits.
UNITS = tl.constexpr(0)
UNITS_AT = tl.constexpr(1)
# For each row, the first of its partial results, and how many it has.
PARTS_AT = tl.constexpr(2)
PATTERN = tl.constexpr(4)

# A row's record.
TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)
# Its own index among the keys that it sees.
INDEX = tl.constexpr(2)
# In record `i`, the row that gives output `i`.
OUTPUT = tl.constexpr(3)
# The slot of its LoRA adapter, or 0.
ADAPTER = tl.constexpr(4)
RECORD = tl.constexpr(5)

# A group: rows that read the same keys. The list of its rows follows these fields.
ROW_COUNT = tl.constexpr(0)
# Keys below `LEADING` are found through the block table. The tail lists the slots of those up to `END`.
# Each entry of both has a word for every part of the cache group. The table has none behind the window.
TABLE_AT = tl.constexpr(1)
LEADING = tl.constexpr(2)
TAIL_AT = tl.constexpr(3)
END = tl.constexpr(4)
LOWEST_INDEX = tl.constexpr(5)
# One unit sums the splits below this into the rows' first part. Each later one makes a part of its own.
FOLDED = tl.constexpr(6)
GROUP_ROWS = tl.constexpr(7)
