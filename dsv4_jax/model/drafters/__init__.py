"""Defines the draft heads. Each is a module with the two functions of `Drafter`."""

from typing import Protocol

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import DSpark, Mtp
from dsv4_jax.model.drafters import dspark, mtp
from dsv4_jax.model.drafters.blocks import Choose, Cursor, DraftInputs, Proposal
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params


class Drafter(Protocol):
    """Describes a draft head.

    Its state lies in pools, addressed by position, so caching and rollback need not know about it.
    """

    def observe(
        self, model: Model, params: Params, pools: Pools, tables: PageTables, inputs: DraftInputs
    ) -> Pools:
        """Stores what later drafts need from a step's rows."""

    def propose(
        self,
        model: Model,
        params: Params,
        pools: Pools,
        tables: PageTables,
        cursor: Cursor,
        choose: Choose,
    ) -> tuple[Proposal, Pools]:
        """Drafts what follows `cursor`. It may write up to `lookahead` positions past it."""


def drafter_of(draft: Mtp | DSpark) -> Drafter:
    """Returns the module that implements this kind of draft head."""
    return mtp if isinstance(draft, Mtp) else dspark
