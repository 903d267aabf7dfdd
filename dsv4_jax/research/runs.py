"""Holds a source's scores, and saves them as JSON Lines. Every version must go on loading."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from dsv4_jax.config.checks import error_context
from dsv4_jax.config.saving import File, write_lines
from dsv4_jax.outputs import Score, Trace
from dsv4_jax.research.arithmetic import Arithmetic, check_precision
from dsv4_jax.research.records.examples import token_ids
from dsv4_jax.research.records.files import read_records, stored_fields
from dsv4_jax.research.samples import Sample

FORMAT, VERSION = "dsv4-scores", 1
IMPOSSIBLE = -9999.0  # stands for -inf, as it does in OpenAI's protocol
ROUNDED_ZERO = 1e-2  # the most by which rounding could lift a log-probability above 0
WIDEST_LIST = 100  # an array with longer rows is stored as bytes
SCORE_TYPES = {"logprobs": "<f4", "ranks": "<i4", "top_token_ids": "<i4", "top_logprobs": "<f4"}
TRACE_TYPES = {"experts": ("<i4", 2), "picks": ("<i4", 2), "hidden_states": ("<f4", 3)}


@dataclass(eq=False, repr=False)
class Run:
    """Holds the scores that one source gave a list of samples, once or several times."""

    name: str
    samples: list[Sample]
    sends: list[list[Score]]  # by repeat, then by sample. Only the first send is traced
    arithmetic: Arithmetic = Arithmetic()  # noqa: RUF009 (it is immutable)

    @property
    def scores(self) -> list[Score]:
        return self.sends[0]

    def __repr__(self) -> str:
        return f"<Run of {self.name}: {len(self.samples)} prompts, sent {len(self.sends)}x>"

    def save(self, file: File, *, overwrite: bool = False) -> None:
        write_lines(file, self.lines(), overwrite)

    @classmethod
    def load(cls, file: File) -> Self:
        records, samples, by_sample = read_records(file, "json"), [], []
        for record in records:
            with error_context(record.where):
                sample, scores = _read(stored_fields(record, FORMAT, VERSION))
            samples.append(replace(sample, where=record.where))
            by_sample.append(scores)
        source = records[0].value.get("source")
        name = f"{Path(file).name} ({source})" if source else Path(file).name
        arithmetic = Arithmetic(*map(records[0].value.get, Arithmetic._fields))
        with error_context(records[0].where):
            check_precision(arithmetic.precision)
        return cls(name, samples, [list(x) for x in zip(*by_sample, strict=False)], arithmetic)

    def lines(self) -> Iterator[str]:
        """Yields the saved form: a line of JSON for each sample."""
        for sample, first, *repeats in zip(self.samples, *self.sends, strict=True):
            fields = {"format": FORMAT, "version": VERSION, "source": self.name}
            fields |= self.arithmetic._asdict()
            fields |= {"context": sample.context, "continuation": sample.continuation}
            fields |= _score_fields(first) | {"repeats": [*map(_score_fields, repeats)]}
            yield json.dumps(fields | {"pieces": sample.pieces}, allow_nan=False)

    def select(self, samples: list[Sample]) -> Self:
        """Returns a run with only the scores of `samples`, in their order."""
        indices = {sample: index for index, sample in enumerate(self.samples)}
        if missing := next((each for each in samples if each not in indices), None):
            raise ValueError(f"{self.name} has no scores for the token ids of {missing.where}.")
        order = range(len(samples)) if samples == self.samples else [indices[x] for x in samples]
        sends = [[send[index] for index in order] for send in self.sends]
        return replace(self, samples=samples, sends=sends)


def checked(score: Score, sample: Sample) -> Score:
    """Checks that `score` covers exactly the sample's tokens, and returns it normalised.

    A side that drops, adds or changes a token would shift every comparison after it. In the result,
    no log-probability is below `IMPOSSIBLE`, and the top tokens are sorted best first.
    """
    count = len(sample.continuation)
    for name in ("token_ids", *SCORE_TYPES):
        array, rank = getattr(score, name), 1 + name.startswith("top_")
        if array is not None and (np.ndim(array) != rank or len(array) != count):
            raise ValueError(f"{count} tokens were to be scored, but {name} is {np.shape(array)}.")
    if tuple(np.asarray(score.token_ids).tolist()) != sample.continuation:
        raise ValueError("Other tokens were scored than those that were sent.")
    if np.shape(score.top_token_ids) != np.shape(score.top_logprobs):  # type: ignore[arg-type]
        raise ValueError("top_token_ids and top_logprobs differ in shape.")
    for kind, by_layer in vars(score.trace or Trace()).items():
        for layer, array in by_layer.items():
            if np.ndim(array) != TRACE_TYPES[kind][1] or len(array) != len(sample) - 1:
                shapes = f"{np.shape(array)}, but there are {len(sample) - 1} rows"
                raise ValueError(f"The {kind} of layer {layer} are {shapes}.")
    score = replace(score, logprobs=_logprobs(score.logprobs))
    if score.top_logprobs is None or not np.size(score.top_logprobs):
        return replace(score, top_token_ids=None, top_logprobs=None)
    best_first = np.argsort(-(top := _logprobs(score.top_logprobs)), axis=1, kind="stable")
    ids = np.take_along_axis(np.asarray(score.top_token_ids), best_first, 1)
    return replace(score, top_token_ids=ids, top_logprobs=np.take_along_axis(top, best_first, 1))


def _logprobs(values: Any) -> np.ndarray:
    array = np.asarray(values, np.float32)
    if len(bad := array[~(array <= ROUNDED_ZERO)]):
        raise ValueError(f"{bad[0]} is no log-probability.")
    return np.maximum(array, np.float32(IMPOSSIBLE))


def _score_fields(score: Score) -> dict[str, Any]:
    arrays = {name: getattr(score, name) for name in SCORE_TYPES}
    fields = {name: _stored(x, SCORE_TYPES[name]) for name, x in arrays.items() if x is not None}
    if score.trace:
        fields["trace"] = {
            kind: {layer: as_bytes(x, dtype) for layer, x in getattr(score.trace, kind).items()}
            for kind, (dtype, _) in TRACE_TYPES.items()
        }
    return fields


def _stored(array: np.ndarray, dtype: str) -> Any:
    wide = np.ndim(array) > 1 and array.shape[1] > WIDEST_LIST
    return as_bytes(array, dtype) if wide else np.asarray(array).tolist()


def as_bytes(array: np.ndarray, dtype: str) -> dict[str, Any]:
    """Returns the JSON of an array as its shape and its bytes."""
    data = base64.b64encode(np.asarray(array, dtype).tobytes()).decode()
    return {"shape": np.shape(array), "base64": data}


def _read(fields: dict[str, Any]) -> tuple[Sample, list[Score]]:
    if missing := [key for key in ("context", "continuation", "logprobs") if key not in fields]:
        raise ValueError(f"Saved scores need {' and '.join(missing)}; this has {[*fields]}.")
    context, continuation = (token_ids(key, fields[key]) for key in ("context", "continuation"))
    if not context or not continuation:
        raise ValueError("Neither the context nor the continuation may be empty.")
    try:
        pieces: Sequence[str] = fields.get("pieces") or ()
        sample = Sample(context, continuation, tuple(map(str, pieces)) or None)
        if pieces and len(pieces) != len(sample):
            raise ValueError(f"There are {len(sample)} tokens but {len(pieces)} pieces.")
        sends = [fields, *(fields.get("repeats") or ())]
        return sample, [checked(_score(each, sample), sample) for each in sends]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"A field is missing or of the wrong type: {error!r}.") from error


def _score(fields: dict[str, Any], sample: Sample) -> Score:
    stored = {"ranks": [0] * len(sample.continuation), "logprobs": fields["logprobs"]}
    stored |= {name: fields[name] for name in SCORE_TYPES if fields.get(name) is not None}
    arrays: Any = {
        name: read_array(name, value, SCORE_TYPES[name]) for name, value in stored.items()
    }
    score = Score(np.array(sample.continuation, np.int32), num_cached_tokens=0, **arrays)
    if traced := fields.get("trace"):
        score.trace = Trace()
        for kind, (dtype, _) in TRACE_TYPES.items():
            for layer, value in traced.get(kind, {}).items():
                getattr(score.trace, kind)[int(layer)] = read_array(kind, value, dtype)
    return score


def read_array(name: str, stored: Any, dtype: str) -> np.ndarray:
    """Reads an array from nested lists, or from what `as_bytes` returns."""
    with error_context(name):
        if isinstance(stored, dict):
            data = base64.b64decode(stored["base64"], validate=True)
            return np.frombuffer(data, dtype).reshape(stored["shape"])
        array, whole = np.array(stored), np.dtype(dtype).kind == "i"
        if array.size and array.dtype.kind not in ("i" if whole else "if"):
            raise ValueError(f"it must hold only {'integers' if whole else 'numbers'}.")
        return array.astype(dtype)
