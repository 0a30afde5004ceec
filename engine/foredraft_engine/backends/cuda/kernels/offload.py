"""Keeps the expert cache's books and copies experts into it, without any help from the host.

Experts are numbered through all layers. A copy is cut into stripes, one for each program, and each stripe
remembers how far it has come. So a copy that was begun on a guess can be stopped, and taken up again.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT

# Together they keep 512 KiB under way, several times what PCIe needs, and leave most of the chip free.
_STRIPES = tl.constexpr(16)
_CHUNK_WORDS = 8192
_DONE = tl.constexpr(2**30)
# The fields of `Books.totals`. The first four are those of `ExpertCounts`.
_HITS, _MISSES, _PREFETCHED, _BYTES_MOVED, _CLOCK = map(tl.constexpr, range(5))
_NEVER = tl.constexpr(2**62)


class Books(NamedTuple):
    """The state of the cache, all on the device.

    Attributes:
        slots: Each expert's slot, or -1.
        guessed: For each expert, whether a guess brought it in and nothing has used it yet.
        owners: Each slot's expert, or -1.
        stamps: When each slot was last used. The clock counts the layers that have run.
        progress: `[slot, stripe]`: the chunks that have arrived.
        queue: The number of experts to be copied, and then their indexes in their layer.
        stop: While it is set, copying ends after the chunk under way.
    """

    slots: torch.Tensor
    guessed: torch.Tensor
    owners: torch.Tensor
    stamps: torch.Tensor
    progress: torch.Tensor
    queue: torch.Tensor
    stop: torch.Tensor
    totals: torch.Tensor

    @classmethod
    def empty(cls, experts: int, slots: int, where: torch.device) -> Self:
        def filled(value: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.full(shape, value, dtype=dtype, device=where)

        return cls(
            slots=filled(-1, experts),
            guessed=filled(0, experts),
            owners=filled(-1, slots),
            stamps=filled(-1, slots, dtype=torch.int64),
            progress=filled(0, slots, _STRIPES.value),
            queue=filled(0, 1 + experts),
            stop=filled(0, 1),
            totals=filled(0, _CLOCK.value + 1, dtype=torch.int64),
        )


@triton.jit(do_not_specialize=["first", "slot_count"])
def _admit(
    slots: tl.tensor,
    guessed: tl.tensor,
    owners: tl.tensor,
    stamps: tl.tensor,
    progress: tl.tensor,
    queue: tl.tensor,
    stop: tl.tensor,
    totals: tl.tensor,
    tally: tl.tensor,
    first: tl.tensor,
    slot_count: tl.tensor,
    GUESS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    expert, stripe = tl.arange(0, BLOCK), tl.arange(0, _STRIPES)
    wanted = tl.load(tally + expert, expert < COUNT, 0) > 0
    slot = tl.load(slots + first + expert, expert < COUNT, -1)
    whole = tl.min(tl.load(progress + slot[:, None] * _STRIPES + stripe, (slot >= 0)[:, None], 0), 1) == _DONE
    unused = tl.load(guessed + first + expert, slot >= 0, 0) != 0
    # A guess shares the time of the layer that is running, and so cannot evict its experts.
    now = tl.load(totals + _CLOCK) + (0 if GUESS else 1)
    # Each barrier keeps one thread's stores from what another has yet to load, or is about to.
    tl.debug_barrier()
    tl.store(stamps + slot, now, wanted & (slot >= 0))
    tl.store(stop, 0)
    if not GUESS:
        # Wrong guesses were never used, so they go first.
        tl.store(stamps + slot, 0, unused & ~wanted)
        tl.store(guessed + first + expert, 0, expert < COUNT)
        tl.store(totals + _CLOCK, now)
        tl.atomic_add(totals + _HITS, tl.sum((wanted & whole).to(tl.int64)), sem="relaxed")
        tl.atomic_add(totals + _MISSES, tl.sum((wanted & ~whole).to(tl.int64)), sem="relaxed")
        tl.atomic_add(totals + _PREFETCHED, tl.sum((wanted & whole & unused).to(tl.int64)), sem="relaxed")
    needed = (wanted & ~whole).to(tl.int32)
    tl.store(queue, tl.sum(needed))
    tl.store(queue + tl.cumsum(needed), expert, needed != 0)
    tl.debug_barrier()

    homeless = tl.where(wanted & (slot < 0), expert, BLOCK)
    count = tl.sum((homeless < BLOCK).to(tl.int32))
    if count > 0:
        place = tl.arange(0, SLOTS)
        ages = tl.load(stamps + place, place < slot_count, _NEVER)
        tl.debug_barrier()
        # A turn takes about a microsecond, and the copy that it leads to takes hundreds.
        for _ in range(count):
            oldest, newcomer = tl.min(ages), tl.min(homeless)
            victim = tl.min(tl.where(ages == oldest, place, SLOTS))
            ages, homeless = (
                tl.where(place == victim, _NEVER, ages),
                tl.where(expert == newcomer, BLOCK, homeless),
            )
            if oldest < now:
                evicted = tl.load(owners + victim)
                tl.debug_barrier()
                tl.store(slots + evicted, -1, evicted >= 0)
                tl.store(slots + first + newcomer, victim)
                tl.store(guessed + first + newcomer, 1 if GUESS else 0)
                tl.store(owners + victim, first + newcomer)
                tl.store(stamps + victim, now)
                tl.store(progress + victim * _STRIPES + stripe, 0)


def admit(books: Books, tally: torch.Tensor, first: int, count: int, *, guess: bool) -> None:
    """Gives slots to the tallied ones among `count` experts from `first`, and queues their copies.

    A `guess` gets only the slots that the running layer leaves.
    """
    slots = triton.next_power_of_2(len(books.owners))
    _admit[(1,)](
        *(*books, tally, first, len(books.owners), guess, count, triton.next_power_of_2(count), slots),
        num_warps=min(max(slots // 512, 4), 16),
        **STRICT,
    )


@triton.jit(do_not_specialize=["first"])
def _copy_experts(
    slots: tl.tensor,
    progress: tl.tensor,
    queue: tl.tensor,
    stop: tl.tensor,
    totals: tl.tensor,
    host: tl.tensor,
    pool: tl.tensor,
    first: tl.tensor,
    words: tl.tensor,
    slot_words: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    stripe, moved = tl.program_id(0), tl.full((), 0, tl.int64)
    chunks = (words + CHUNK * (_STRIPES - stripe) - 1) // (CHUNK * _STRIPES)
    for at in range(tl.load(queue)):
        expert = tl.load(queue + 1 + at).to(tl.int64)
        slot = tl.load(slots + first + expert).to(tl.int64)
        if slot >= 0:
            chunk = tl.load(progress + slot * _STRIPES + stripe)
            # An atomic is read by one thread for all, so they agree on where they stopped.
            going = tl.atomic_add(stop, 0, sem="relaxed") == 0
            while going & (chunk < chunks):
                start = (chunk * _STRIPES + stripe) * CHUNK
                word = start + tl.arange(0, CHUNK)
                values = tl.load(host + expert * words + word, word < words)
                going = tl.atomic_add(stop, 0, sem="relaxed") == 0
                tl.store(pool + slot * slot_words + word, values, word < words)
                moved += 4 * tl.minimum(words - start, CHUNK)
                chunk += 1
            tl.debug_barrier()
            tl.store(progress + slot * _STRIPES + stripe, tl.where(chunk < chunks, chunk, _DONE))
    tl.atomic_add(totals + _BYTES_MOVED, moved, sem="relaxed")


def copy_experts(books: Books, host: torch.Tensor, pool: torch.Tensor, first: int) -> None:
    """Copies the queued ones of a layer's records, which lie in pinned memory, to their slots in the pool."""
    host, pool = host.view(torch.int32), pool.view(torch.int32)
    _copy_experts[(_STRIPES.value,)](
        *(books.slots, books.progress, books.queue, books.stop, books.totals, host, pool, first),
        *(host.shape[1], pool.shape[1], _CHUNK_WORDS),
        num_warps=8,
        **STRICT,
    )
