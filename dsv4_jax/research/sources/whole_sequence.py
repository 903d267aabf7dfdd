"""Makes the functional model a source, to compare a trainer's parameters with a sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dsv4_jax.outputs import ReplayArg, Score, Trace, TraceLevel, replays_for
from dsv4_jax.research.sources.arrays import check_ids, score_of

if TYPE_CHECKING:
    from dsv4_jax.functional import Model, Rounding

PADDED_TO = 256  # so that prompts share a few compiled programs


class Functional:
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

    def score(
        self,
        contexts: Sequence[Sequence[int]],
        continuations: Sequence[Sequence[int]],
        *,
        top_logprobs: int = 0,
        trace: TraceLevel = False,
        replay: ReplayArg = None,
    ) -> list[Score]:
        """Scores token ids as `LLM.score` does."""
        scores, forced = [], replays_for(replay, len(continuations))
        for context, continuation, choices in zip(contexts, continuations, forced, strict=True):
            out = self._forward([*context, *continuation], choices or Trace())
            scores.append(score_of(out.logits[len(context) - 1 :], continuation, top_logprobs))
            if trace:
                hidden_states = out.hidden_states if trace is True else {}
                scores[-1].trace = Trace(out.experts, out.picks, hidden_states)
        return scores

    def _forward(self, tokens: list[int], forced: Trace) -> Any:
        import jax

        from dsv4_jax.functional import forward
        from dsv4_jax.model.replay import checked_experts, checked_picks

        config, rows = self.model.config, len(tokens) - 1
        check_ids(tokens, config.vocab_size)
        padding = 0, -rows % PADDED_TO
        experts = checked_experts(config, rows, forced.experts)
        choices = {"experts": experts, "picks": checked_picks(config, rows, forced.picks)}
        options = jax.tree.map(lambda x: np.pad(x, (padding, (0, 0)), constant_values=-1), choices)
        if self.rounding:
            options["rounding"] = self.rounding
        out = jax.jit(forward)(self.model, self.params, np.pad(tokens[:-1], padding), **options)
        return jax.tree.map(lambda x: np.asarray(x)[:rows], out)
