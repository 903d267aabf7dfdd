"""Launches a step's stages on both sides, with the microbatches taking turns.

Nothing here waits for a device. Every host launches everything, in the same order, and JAX leaves
out what has none of the host's devices.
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
    """`mesh` is the attention side's. The FFNs among `params` lie on the other."""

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
        self._layers = stage_programs.halves(model.config)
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
        """Rows that skip the decoder pass through it as padding, so `upper_rows` goes unused."""
        return self._stages(plans, bucket, microbatch_rows(bucket), None)[0]

    def _traced_step(self, plans: Plans, bucket: int, forced: list[Choices]) -> Any:
        """A traced step is never split into microbatches."""
        output, seen = self._stages(plans, bucket, (bucket,), forced)
        by_kind = tuple(map(list, zip(*seen, strict=True)))
        return output, self._launch(self.attention.from_replicas, by_kind)

    def _stages(
        self, plans: Plans, bucket: int, sizes: tuple[int, ...], forced: list[Choices] | None
    ) -> tuple[StepOutput, LayerOutputs]:
        self._result, params, seen = None, self._mesh_params, LayerOutputs()
        self._compiling = (kind := (bucket, bool(forced))) not in self._known_steps
        self.state, opened, batches = self._launch(
            self.attention.begin, params, self.state, plans, bucket=bucket, sizes=sizes
        )
        walks = [self._walk(batch, forced, seen) for batch in batches]
        (batches,) = deque(zip(*walks, strict=True), maxlen=1)
        self.state, result = self._launch(self.attention.end, params, self.state, opened, batches)
        self._result, output = result, StepOutput(result.tokens, result.drafts, self._counts())
        self._known_steps.add(kind)
        return output, seen

    def _walk(
        self, batch: Microbatch, forced: list[Choices] | None, seen: LayerOutputs
    ) -> Iterator[Microbatch]:
        """Takes a microbatch through the layers, and gives way whenever it is with the FFN."""
        attention = self.attention
        for number, (layer, (near, far)) in enumerate(
            zip(self._layers, self._indices, strict=True)
        ):
            if number == self.model.config.first_upper_layer:
                (batch,) = self._with_pools(attention.enter_upper_layers, batch)
            given = forced[number] if forced else None
            carry, question, picks = self._with_pools(
                attention.attend, near, batch, given, spec=layer.attention, decoding=layer.decoding
            )
            answer = self.bridge.receive(self._answer(far, self.bridge.send(question), layer.ffn))
            yield batch
            carry, experts = self._launch(attention.absorb, carry, answer)
            batch = batch._replace(carry=carry)
            if forced:
                seen.append((Choices(experts, picks), carry.streams.values))
        yield batch

    def _answer(self, index: Array, questions: list[Any], spec: Mixture | Mlp) -> list[Any]:
        bank = self.experts and self.experts.bank
        bank, answers = self._launch(self.ffn.answer, self._ffns, bank, index, questions, spec=spec)
        if self.experts:
            self.experts.bank = bank
        return answers

    def _counts(self) -> Array | None:
        """Brings the bank's hits and misses to the attention side, where the leader is."""
        if not self.experts:
            return None
        self.experts.bank, counts = self._launch(self.ffn.take_expert_counts, self.experts.bank)
        received = self.bridge.receive([counts] * (self.mesh.size // self.ffn_mesh.size))
        return self._launch(self.attention.from_replicas, received)

    def _with_pools(self, program: Any, *arrays: Any, **static: Any) -> list[Any]:
        """The pools stay in the state, where `recover` finds them after an interruption."""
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
