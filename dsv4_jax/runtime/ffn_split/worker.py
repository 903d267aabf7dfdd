"""Launches a step's stages on both sides, with the microbatches taking turns.

Nothing here waits for a device. Every host launches everything, in the same order, and JAX skips
the programs that use none of the host's devices.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from dsv4_jax.checkpoint.loading.shards import from_host
from dsv4_jax.config.layers import Mixture, Mlp
from dsv4_jax.model.layer import Choices
from dsv4_jax.model.step import LayerOutputs
from dsv4_jax.parallel.sharding import REPLICATED
from dsv4_jax.runtime.ffn_split import programs as stage_programs
from dsv4_jax.runtime.ffn_split.bridge import Bridge
from dsv4_jax.runtime.ffn_split.stages import Ffns, Microbatch, microbatch_rows
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.step.plan import StepInputs
from dsv4_jax.step.step import StepResult


class FfnSplitWorker(Worker):
    """Runs steps under the FFN split.

    `mesh` is the attention side's. The FFNs among `params` lie on the FFN side's mesh.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        model, mesh = self.model, self.mesh
        self.ffn_mesh: Mesh = jax.tree.leaves(self._ffns)[0].sharding.mesh
        self.bridge = Bridge(mesh, self.ffn_mesh)
        self.attention = stage_programs.AttentionPrograms(model, mesh)
        self.ffn = stage_programs.FfnPrograms(model, self.ffn_mesh)
        self._layers = stage_programs.layer_arguments(model.config)
        whole = [NamedSharding(side, REPLICATED) for side in (mesh, self.ffn_mesh)]
        self._indices = [[from_host(x.indices, side) for side in whole] for x in self._layers]

    def _step(self, inputs: StepInputs, bucket: int, upper_rows: int | None) -> StepResult:
        """Launches every stage of a step, alternating between the microbatches at each layer.

        `upper_rows` is ignored: rows that skip the upper layers become padding. A traced step is
        never split into microbatches.
        """
        attention, params, forced = self.attention, self._mesh_params, inputs.forced
        sizes, outputs = (bucket,) if forced else microbatch_rows(bucket), LayerOutputs()
        arrays = params, self.state, inputs._replace(forced=None)
        begun = self._run(attention.begin, *arrays, bucket=bucket, sizes=sizes)
        self.state, opened, batches = begun
        walks = [self._walk(batch, forced, outputs) for batch in batches]
        (batches,) = deque(zip(*walks, strict=True), maxlen=1)
        self.state, result = self._run(attention.end, params, self.state, opened, batches)
        by_kind = tuple(map(list, zip(*outputs, strict=True)))
        layers = self._run(attention.from_shards, by_kind, bucket=bucket) if forced else None
        return result._replace(expert_counts=self._counts(), layers=layers)

    def _walk(
        self, batch: Microbatch, forced: list[Choices] | None, outputs: LayerOutputs
    ) -> Iterator[Microbatch]:
        """Takes a microbatch through the layers, yielding whenever it is on the FFN side."""
        attention, bridge = self.attention, self.bridge
        for number, (spec, is_upper, ffn, _) in enumerate(self._layers):
            if number == self.model.config.first_upper_layer:
                (batch,) = self._with_pools(attention.enter_upper_layers, batch)
            indices, ffn_indices = self._indices[number]
            arrays = indices, batch, forced[number] if forced else None
            attended = self._with_pools(attention.attend, *arrays, spec=spec, is_upper=is_upper)
            carry, ffn_input, picks = attended
            ffn_output = bridge.receive(self._run_ffn(ffn_indices, bridge.send(ffn_input), ffn))
            yield batch
            carry, experts = self._run(attention.absorb, carry, ffn_output)
            batch = batch._replace(carry=carry)
            if forced:
                outputs.append((Choices(experts, picks), carry.streams.values))
        yield batch

    def _run_ffn(self, index: Array, ffn_inputs: list[Any], spec: Mixture | Mlp) -> list[Any]:
        arrays = self._ffns, self.experts and self.experts.bank, index, ffn_inputs
        bank, ffn_outputs = self._run(self.ffn.answer, *arrays, spec=spec)
        if self.experts:
            self.experts.bank = bank
        return ffn_outputs

    def _counts(self) -> Array | None:
        """Returns and resets the bank's hits and misses, on devices that host 0 can read."""
        if not self.experts:
            return None
        self.experts.bank, counts = self._run(self.ffn.take_expert_counts, self.experts.bank)
        received = self.bridge.receive([counts] * (self.mesh.size // self.ffn_mesh.size))
        return self._run(self.attention.from_replicas, received)

    def _with_pools(self, program: Any, *arrays: Any, **static: Any) -> list[Any]:
        """Launches a program that updates the pools, and returns its other results.

        The pools stay in the state, where `recover` finds them after an interruption.
        """
        cached = self._mesh_params, self.state.pools, self.state.tables
        pools, *results = self._run(program, *cached, *arrays, **static)
        self.state = self.state.replace(pools=pools)
        return results

    @property
    def _ffns(self) -> Ffns:
        return Ffns(self.params.moe, self.params.mlp)
