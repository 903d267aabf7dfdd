"""Launches split steps. All other programs run on the attention side's mesh, as without a split."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from dsv4_jax.parallel.sharding import on_mesh
from dsv4_jax.runtime.compile.programs import RESULT_SPECS
from dsv4_jax.runtime.ffn_split.arrays import TwoForms, side_view
from dsv4_jax.runtime.ffn_split.joint import ffn_mesh_of, joint_mesh
from dsv4_jax.runtime.worker import Worker
from dsv4_jax.step.plan import StepInputs
from dsv4_jax.step.state import State
from dsv4_jax.step.step import StepResult


class FfnSplitWorker(Worker):
    """Runs steps under the FFN split.

    `mesh` is the attention side's. The FFNs among `params` lie on the FFN side's mesh.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        both = joint_mesh(self.mesh, ffn_mesh_of(self.params))
        self._params, self._state, self._bank = (TwoForms(both) for _ in range(3))
        self._adapter_forms = TwoForms(both)
        self._result_shardings = on_mesh(RESULT_SPECS, self.mesh)

    @property
    def state(self) -> State:
        return self._state.own

    @state.setter
    def state(self, state: State) -> None:
        self._state.own = state

    def recover(self) -> None:
        super().recover()
        self._state.renew_placeholders()

    def sleep(self, keeps_weights: bool) -> None:
        self._params.own = self._bank.own = None  # their joint forms would keep the memory
        self._adapter_forms.own = None
        self._state.renew_placeholders()
        super().sleep(keeps_weights)

    def end_update(self, apply: bool) -> None:
        self._params.own = None  # or the old weights would stay while the new ones arrive
        super().end_update(apply)

    def write_adapter(self, slot: int, leaves: dict[str, list[np.ndarray]]) -> None:
        self._adapter_forms.own = None  # the stacks are written in place
        super().write_adapter(slot, leaves)

    def _step(self, inputs: StepInputs, bucket: int, upper_rows: int | None) -> StepResult:
        arrays = *self._joint_arrays(), inputs
        state, (result, _) = self._run(self.programs.step, *arrays, bucket=bucket, upper_rows=None)
        self._state.joint = state.replace(bank=None)
        if self.experts:
            self._bank.joint = state.bank
            self.experts.bank = self._bank.own

        def view(sharding: NamedSharding, arrays: Any) -> Any:
            return jax.tree.map(lambda x: side_view(x, sharding), arrays)

        return StepResult._make(map(view, self._result_shardings, result))

    def _joint_arrays(self) -> tuple[Any, State]:
        """Returns the weights and the state as the step takes them."""
        self._params.own, state = self.params, self._state.joint
        if self.experts:
            self._bank.own = self.experts.bank
            state = state.replace(bank=self._bank.joint)
        if not self._adapters:
            return self._params.joint, state
        self._adapter_forms.own = self._adapters.stacks
        return self._params.joint.replace(adapters=self._adapter_forms.joint), state
