"""The fixed key bases of mode M4, worked out from a stage's weights."""

import numpy as np

from shardline.kernels.batch import Floats
from shardline.kernels.pages.layout import project_rank
from shardline.kernels.program import Attend, Heads, Norm, Program, Project
from shardline.kernels.weights import Matrix


def key_bases(program: Program) -> Floats:
    """[layer, KV head, rank, head size]: the channels of the rotary pairs that weigh most in a score.

    Averaged over positions, the rotary turn leaves keys no correlation between channels, so the best basis
    that is the same for every page is a choice of channels.
    """
    heads, bases = program.heads, []
    for before, op in zip(program.ops, program.ops[1:], strict=False):
        if isinstance(op, Attend) and isinstance(before, Project):
            queries = _pair_power(before.matrices[0], before.norm, op.query_norm, heads)
            keys = _pair_power(before.matrices[1], before.norm, op.key_norm, heads)
            pairs = np.argsort(-queries * keys, axis=1)[:, : project_rank(heads.size) // 2]
            bases.append(np.eye(heads.size, dtype=np.float32)[np.hstack([pairs, pairs + heads.size // 2])])
    return np.stack(bases)


def _pair_power(matrix: Matrix, before: Norm | None, after: Norm | None, heads: Heads) -> Floats:
    power = ((matrix.values() * (before.weight if before else 1)) ** 2).sum(axis=1).reshape(-1, heads.size)
    power *= after.weight**2 if after else 1
    return power.reshape(heads.kv, -1, heads.size // 2).mean(axis=1)
