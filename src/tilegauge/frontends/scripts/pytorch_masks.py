"""Gives attention its mask before that is broadcast.

The transformers library spreads a mask of padded keys over all queries, which attention would then store and read.
"""

from typing import Any

import torch

aten = torch.ops.aten
_VIEWS = (aten.unsqueeze, aten.expand, aten.slice, aten.view, aten.reshape, aten.alias)
_ANDS = (aten.__and__, aten.bitwise_and, aten.logical_and)


def narrow_masks(program: Any) -> None:
    for node in program.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        if len(node.args) > 3 and node.args[3] is not None:
            node.update_arg(3, _narrowed(node.args[3]))
    program.graph_module.recompile()


def _op(node: Any) -> Any:
    """Returns the op that gives a node's value, unless an op in place may change that value afterwards."""
    if not isinstance(node, torch.fx.Node) or _may_change(node):
        return None
    return getattr(node.target, "overloadpacket", None)


def _may_change(node: Any) -> bool:
    schemas = {user: user.target._schema for user in node.users if hasattr(user.target, "_schema")}
    views = (user for user, schema in schemas.items() if any(result.alias_info for result in schema.returns))
    return any(schema.is_mutable for schema in schemas.values()) or any(map(_may_change, views))


def _is_move(node: Any) -> bool:
    """Says whether the node gives its operand for another device, and in the same type."""
    return _op(node) is aten.to and node.meta["val"].dtype == node.args[0].meta["val"].dtype


def _narrowed(mask: Any) -> Any:
    """Returns a node whose value broadcasts to that of `mask`."""
    if (_op(mask) is aten.expand or _is_move(mask)) and mask.args[0].meta["val"].ndim > 1:
        return _narrowed(mask.args[0])
    if _op(mask) in _ANDS and all(isinstance(one, torch.fx.Node) for one in mask.args):
        for kept, other in (mask.args, mask.args[::-1]):
            is_mask = kept.meta["val"].dtype == torch.bool and kept.meta["val"].ndim > 1
            if is_mask and _is_true(other) and not _may_change(kept):
                return _narrowed(kept)
    return mask


def _is_true(node: Any) -> bool:
    """Says whether every element is known to be true."""
    op = _op(node)
    if op in (aten.ones, aten.new_ones, aten.ones_like):
        return bool(node.meta["val"].dtype == torch.bool)
    if op in _VIEWS or _is_move(node):
        return _is_true(node.args[0])
    if op in _ANDS:
        return all(map(_is_true, node.args))
    return op is aten.ge and node.args[1] == 0 and _is_count(node.args[0])


def _is_count(node: Any) -> bool:
    """Says whether the node numbers places from 0 on."""
    op = _op(node)
    if op in _VIEWS or (op is aten.add and node.args[1] == 0):
        return _is_count(node.args[0])
    return op is aten.arange and node.target is aten.arange.default and node.meta["val"].dtype == torch.int64
