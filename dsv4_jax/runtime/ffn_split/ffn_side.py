"""Serves one step's FFNs on an FFN device, with the crossings that `attention_side.py` makes.

It scans the layers in the same runs as that side. In one process, XLA makes all the GPUs meet the
first time that each collective runs, so those first times must coincide.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jax import Array, lax

from dsv4_jax.model import step
from dsv4_jax.model.adapters import for_rows
from dsv4_jax.model.ffn import feed_forward
from dsv4_jax.model.layer import BoundLayer, Choices
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.runtime.ffn_split import link
from dsv4_jax.runtime.ffn_split.link import Message, Receipt, Way
from pallas_kernels.expert_bank.reference import ExpertBank


class Progress(NamedTuple):
    """Holds what passes between layers."""

    bank: ExpertBank | None
    receipt: Receipt
    reply: Message | None = None  # with two microbatches, the output that has yet to go back


def serve(
    model: Model,  # with the attention side's layout
    params: Params,
    bank: ExpertBank | None,
    forced: list[Choices] | None,  # only the shapes count: the values come with the rows
    *,
    bucket: int,
) -> tuple[ExpertBank | None, Receipt]:
    """Answers every layer's rows. The receipt must be kept, or the last reply is optimised away."""
    config, first = model.config, model.config.first_upper_layer
    rows, *other = link.microbatch_rows(bucket, traced=forced is not None)
    blank = link.blank_message(model, rows, link.lanes(model.layout))
    cross = partial(link.cross_from_ffn, model.layout)

    def run_whole(layer: BoundLayer, progress: Progress, forced: Choices) -> tuple[Progress, None]:
        question, receipt = cross(Way.TO_FFN, blank, progress.receipt)
        bank, reply = _answer(layer, progress.bank, question, forced.experts)
        _, receipt = cross(Way.TO_ATTENTION, reply, receipt)
        return Progress(bank, receipt), None

    def run_in_turns(layer: BoundLayer, progress: Progress, _: Choices) -> tuple[Progress, None]:
        def turn(_: Array, progress: Progress) -> Progress:
            assert progress.reply
            question, receipt = cross(Way.BOTH, progress.reply, progress.receipt)
            bank, reply = _answer(layer, progress.bank, question, None)
            return Progress(bank, receipt, reply)

        return lax.fori_loop(0, 2, turn, progress), None

    own, progress = replace(model, layout=model.layout.ffn_side), Progress(bank, link.FIRST_RECEIPT)
    upper = [] if first is None else [(step.upper_layers(config), first)]
    for specs, start in [(config.layers[:first], 0), *upper]:
        scan: Any = partial(step.scan_layers, own, params, specs, start, forced)
        if other:
            (bank, receipt, last), _ = scan(run_in_turns, progress._replace(reply=blank))
            progress = Progress(bank, cross(Way.TO_ATTENTION, last, receipt)[1])
        else:
            progress, _ = scan(run_whole, progress)
    return progress.bank, progress.receipt


def _answer(
    layer: BoundLayer, bank: ExpertBank | None, question: Message, like_forced: Array | None
) -> tuple[ExpertBank | None, Message]:
    """Runs the layer's FFN on the rows of all the attention devices that this one serves."""
    (model, spec, params, indices), (x, tokens, listed, adapter) = layer, question
    params = for_rows(params, adapter)
    forced = None if like_forced is None else listed[:, : like_forced.shape[1]]
    y, experts, bank = feed_forward(model, spec.ffn, params, indices.ffn, x, tokens, forced, bank)
    return bank, link.message(model, y, tokens, experts, adapter)
