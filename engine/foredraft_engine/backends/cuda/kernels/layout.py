"""Where things are in a step's plan: one int32 array, which is all that the kernels know of the step.

The array has a header, then a record for each row, then lists that the records point to by offset.
native/batch/cuda_plan.h and cuda_states.h write it.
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
# For recurrent layers: the count of walks and the list of their offsets, the rows' links, and the count of
# the trees' rows. A commit's plan has only walks, whose rows are kept ones.
WALKS = tl.constexpr(32)
WALKS_AT = tl.constexpr(33)
LINKS_AT = tl.constexpr(34)
KEPT_ROWS = tl.constexpr(35)
HEADER = tl.constexpr(36)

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

# A row's link, for the convolution: its parent's row, its walk's `SOURCE_AT`, and its place among the rows
# that are kept for a commit. Each may be -1.
PARENT = tl.constexpr(0)
LINKED_SOURCE_AT = tl.constexpr(1)
KEPT = tl.constexpr(2)
LINK = tl.constexpr(3)

# A walk takes a recurrent state through a segment's nodes. Its source is a list of blocks, or -1 for zeros.
SOURCE_AT = tl.constexpr(0)
SOURCE_POSITION = tl.constexpr(1)
# Node 0's row, and for a tree its place among the kept rows.
FIRST_ROW = tl.constexpr(2)
FIRST_KEPT = tl.constexpr(3)
VISITS_AT = tl.constexpr(4)
LEGS = tl.constexpr(5)
FIRST_LEG = tl.constexpr(6)

# A visit is `node * FLAGS` plus flags. It may start from the marked state, and may mark its result.
RESTORES = tl.constexpr(1)
MARKS = tl.constexpr(2)
FLAGS = tl.constexpr(4)

# A leg: after so many of the walk's visits, the state goes to a list of blocks. A tree has -1 for those.
VISITED = tl.constexpr(0)
TARGET_AT = tl.constexpr(1)
# Whether they are other blocks than the source's, so that their slack may not be zero.
FRESH = tl.constexpr(2)
LEG = tl.constexpr(3)
