"""Bringing the pieces of a sharded optimizer together on one worker, for a framework's own checkpoint."""

from typing import Any

import numpy as np

from reknit._errors import MemberLost
from reknit._frameworks.values import pack, unpack
from reknit._group.group import Group
from reknit._state.sharded import Saved


def whole_state_dict(optimizer: Any, world: Group) -> dict[str, Any] | None:
    """All members call this. Rank 0 gets that of the unsharded optimizer, on the host, unless a member is lost."""
    own = optimizer._pieces.kept()
    if (kept := world.all_gather(np.array(list(own), np.int64))) is None:
        return None
    earlier = {piece for pieces in kept[: world.rank] for piece in pieces.tolist()}
    part = {piece: saved and tuple(saved) for piece, saved in own.items() if piece not in earlier}
    try:
        parts = world.gather(np.frombuffer(pack(part, "the optimizer's state"), np.uint8), dst=0)
    except MemberLost:
        return None
    pieces = {piece: saved and Saved(*saved) for data in parts or () for piece, saved in unpack(data.tobytes()).items()}
    if parts is None or len(pieces) < len(optimizer._pieces.cuts):
        return None
    whole: dict[str, Any] = optimizer._state_dict_of(pieces)
    return whole
