"""Joins a model's cache layout to the block pool, and block tables to the native step loops."""

from array import array

from foredraft_engine import _batch
from foredraft_engine.cache_layout import CacheLayout
from foredraft_kv import blocks_for
from foredraft_kv.cache_groups import FULL, Group, StateGroup, WindowGroup
from foredraft_kv.table import BlockTable


def pool_groups(layout: CacheLayout, window: int | None = None) -> tuple[Group, ...]:
    """`window` stands in for the model's own."""
    groups: list[Group] = [FULL] if layout.full else []
    if layout.window and (window := window or layout.window.window):
        groups.append(WindowGroup(max(1, blocks_for(window - 1)), layout.window.parts))
    if layout.state_parts:
        groups.append(StateGroup(layout.state_parts))
    return tuple(groups)


def native_tables(table: BlockTable) -> _batch.BlockTables:
    """It follows the table's changes."""
    window, state = table.window, table.state
    if not (window or state):
        return _batch.BlockTables(table.blocks)
    return _batch.BlockTables(
        table.blocks,
        FULL in table.groups,
        *((window.blocks, window.group.span, window.group.parts) if window else (array("i"), 0, 0)),
        *((state.blocks, state.group.parts) if state else (array("i"), 0)),
    )
