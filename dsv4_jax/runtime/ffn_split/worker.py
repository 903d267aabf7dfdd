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

from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.loading.shards import from_host
from dsv4_jax.config.layers import Mixture, Mlp
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.step import Choices, LayerOutputs
from dsv4_jax.parallel.sharding import WHOLE
from dsv4_jax.runtime.compile.programs import Programs
from dsv4_jax.runtime.ffn_split import programs as stage_programs
from dsv4_jax.runtime.ffn_split.bridge import Bridge
from dsv4_jax.runtime.ffn_split.stages import Ffns, Microbatch, microbatch_rows
from dsv4_jax.runtime.worker import StepOutput, Worker
from dsv4_jax.step.plan import Plans


class FfnSplitWorker(Worker):
    """Runs steps under the FFN split.

    `mesh` is the attention side's. The FFNs among `params` lie on the FFN side's mesh.
    """

    def __init__(
        self,
        settings: Settings,
        model: Model,
        mesh: Mesh,
        programs: Programs,
        params: Params,
        tables: EngramTables | None = None,
        experts: ExpertStore | None = None,
    ) -> None:
        super().__init__(settings, model, mesh, programs, params, tables, experts)
        self.ffn_mesh: Mesh = jax.tree.leaves(self._ffns)[0].sharding.mesh
        self.bridge = Bridge(mesh, self.ffn_mesh)
        self.attention = stage_programs.attention_programs(model, mesh)
        self.ffn = stage_programs.ffn_programs(stage_programs.ffn_model(model), self.ffn_mesh)
        self._layers = stage_programs.layer_arguments(model.config)
        self._indices = [
            [
                from_host(layer.layer_indices, NamedSharding(side, WHOLE))
                for side in (mesh, self.ffn_mesh)
            ]
            for layer in self._layers
        ]
        self._known_steps: set[tuple[int, bool]] = set()
        self._compiling = True

    def _step(self, plans: Plans, bucket: int, upper_rows: int | None) -> StepOutput:
        """Runs a step, ignoring `upper_rows`: rows that skip the upper layers become padding."""
        return self._stages(plans, bucket, microbatch_rows(bucket), None)[0]

    def _traced_step(self, plans: Plans, bucket: int, forced: list[Choices]) -> Any:
        """Runs a traced step, which is never split into microbatches."""
        output, layer_outputs = self._stages(plans, bucket, (bucket,), forced)
        by_kind = tuple(map(list, zip(*layer_outputs, strict=True)))
        return output, self._launch(self.attention.from_replicas, by_kind)

    def _stages(
        self, plans: Plans, bucket: int, sizes: tuple[int, ...], forced: list[Choices] | None
    ) -> tuple[StepOutput, LayerOutputs]:
        """Launches every stage of a step, alternating between the microbatches at each layer."""
        self._result, params, layer_outputs = None, self._mesh_params, LayerOutputs()
        self._compiling = (kind := (bucket, bool(forced))) not in self._known_steps
        self.state, opened, batches = self._launch(
            self.attention.begin, params, self.state, plans, bucket=bucket, sizes=sizes
        )
        walks = [self._walk(batch, forced, layer_outputs) for batch in batches]
        (batches,) = deque(zip(*walks, strict=True), maxlen=1)
        self.state, result = self._launch(self.attention.end, params, self.state, opened, batches)
        self._result, output = result, StepOutput(result.tokens, result.drafts, self._counts())
        self._known_steps.add(kind)
        return output, layer_outputs

    def _walk(
        self, batch: Microbatch, forced: list[Choices] | None, layer_outputs: LayerOutputs
    ) -> Iterator[Microbatch]:
        """Takes a microbatch through the layers, yielding whenever it is on the FFN side."""
        attention = self.attention
        for number, (layer, (attention_index, ffn_index)) in enumerate(
            zip(self._layers, self._indices, strict=True)
        ):
            if number == self.model.config.first_upper_layer:
                (batch,) = self._with_pools(attention.enter_upper_layers, batch)
            layer_forced = forced[number] if forced else None
            carry, ffn_input, picks = self._with_pools(
                attention.attend,
                attention_index,
                batch,
                layer_forced,
                spec=layer.attention,
                decoding=layer.decoding,
            )
            ffn_output = self.bridge.receive(
                self._run_ffn(ffn_index, self.bridge.send(ffn_input), layer.ffn)
            )
            yield batch
            carry, experts = self._launch(attention.absorb, carry, ffn_output)
            batch = batch._replace(carry=carry)
            if forced:
                layer_outputs.append((Choices(experts, picks), carry.streams.values))
        yield batch

    def _run_ffn(self, index: Array, ffn_inputs: list[Any], spec: Mixture | Mlp) -> list[Any]:
        bank = self.experts and self.experts.bank
        bank, ffn_outputs = self._launch(
            self.ffn.answer, self._ffns, bank, index, ffn_inputs, spec=spec
        )
        if self.experts:
            self.experts.bank = bank
        return ffn_outputs

    def _counts(self) -> Array | None:
        """Brings the bank's hits and misses to the attention side, where the leader is."""
        if not self.experts:
            return None
        self.experts.bank, counts = self._launch(self.ffn.take_expert_counts, self.experts.bank)
        received = self.bridge.receive([counts] * (self.mesh.size // self.ffn_mesh.size))
        return self._launch(self.attention.from_replicas, received)

    def _with_pools(self, program: Any, *arrays: Any, **static: Any) -> list[Any]:
        """Launches a program that updates the pools, and returns its other results.

        The pools stay in the state, where `recover` finds them after an interruption.
        """
        cached = self._mesh_params, self.state.pools, self.state.tables
        pools, *results = self._launch(program, *cached, *arrays, **static)
        self.state = self.state.replace(pools=pools)
        return results

    def _launch(self, program: Any, *arrays: Any, **static: Any) -> Any:
        if self._compiling:  # its shapes may be new, which `_run` cannot tell
            self._compiled.discard((program, *static.values()))
        return self._run(program, *arrays, **static)

    @property
    def _ffns(self) -> Ffns:
        return Ffns(self.params.moe, self.params.mlp)
