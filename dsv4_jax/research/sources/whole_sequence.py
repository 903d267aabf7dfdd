"""Makes the functional model a source, to compare a trainer's parameters with a sampler."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dsv4_jax.outputs import Trace, TraceLevel
from dsv4_jax.research.sources.arrays import Forward, LogitsSource, check_ids

if TYPE_CHECKING:
    from dsv4_jax.functional import Model, Rounding

PADDED_TO = 256  # so that prompts share a few compiled programs


class Functional(LogitsSource):
    """Scores with `functional.forward`, a whole sequence at a time."""

    def __init__(self, model: "Model", params: Any, rounding: "Rounding | None" = None) -> None:
        self.model, self.params, self.rounding = model, params, rounding
        kinds = [kind for kind, on in rounding._asdict().items() if on] if rounding else []
        self.name = f"functional,rounding={'+'.join(kinds)}" if kinds else "functional"

    @classmethod
    def load(cls, name: str, rounding: str = "") -> Self:
        """Loads a model by name. `rounding` joins fields of `Rounding`, as in "cache+indexer"."""
        from dsv4_jax.functional import Rounding, load

        kinds = dict.fromkeys(filter(None, str(rounding).split("+")), True)
        if not kinds.keys() <= set(Rounding._fields):
            raise ValueError(f"rounding joins any of {', '.join(Rounding._fields)} with +.")
        return cls(*load(name), Rounding(**kinds) if kinds else None)

    def _run(self, ids: list[int], start: int, level: TraceLevel, replay: Trace | None) -> Forward:
        import jax

        from dsv4_jax.functional import forward
        from dsv4_jax.model.replay import checked_experts, checked_picks

        config, rows, forced = self.model.config, len(ids) - 1, replay or Trace()
        check_ids(ids, config.vocab_size)
        padding = 0, -rows % PADDED_TO
        experts = checked_experts(config, rows, forced.experts)
        choices = {"experts": experts, "picks": checked_picks(config, rows, forced.picks)}
        options = jax.tree.map(lambda x: np.pad(x, (padding, (0, 0)), constant_values=-1), choices)
        if self.rounding:
            options["rounding"] = self.rounding
        out = jax.jit(forward)(self.model, self.params, np.pad(ids[:-1], padding), **options)
        out = jax.tree.map(lambda x: np.asarray(x)[:rows], out)
        hidden_states = out.hidden_states if level is True else {}
        return out.logits[start - 1 :], Trace(out.experts, out.picks, hidden_states)
