"""Reads vLLM's `kv_transfer_config` and `kv_transfer_params`, for handoffs between servers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PRODUCER, CONSUMER, BOTH = ROLES = "kv_producer", "kv_consumer", "kv_both"
PARAMS = "kv_transfer_params"  # the one key of `SamplingParams.extra_args`
NEEDS_A_TIER = "a tier that the other server reads too, such as dir:PATH or valkey://HOST:PORT"


def read_role(config: Any) -> str | None:
    """Checks `kv_transfer_config`, and returns its `kv_role`."""
    if config is None:
        return None
    if not isinstance(config, Mapping) or config.get("kv_role") not in ROLES:
        raise ValueError(f"kv_transfer_config needs a kv_role, one of {', '.join(ROLES)}.")
    if unknown := [key for key, value in config.items() if key != "kv_role" and value is not None]:
        raise ValueError(
            f"kv_transfer_config takes only kv_role, not {unknown[0]!r}. Pages travel through "
            "kv_tiers, so there is no connector."
        )
    return config["kv_role"]


class TransferParams(NamedTuple):
    """Holds what a request's `kv_transfer_params` ask for."""

    do_remote_decode: bool = False  # another server will decode, so hand the prompt's pages over
    do_remote_prefill: bool = False  # another server has handed them over
    numerics: str | None = None  # that server's, by which a miss can be explained

    @classmethod
    def of(cls, extra_args: Any) -> "TransferParams":
        """Checks and reads `SamplingParams.extra_args`.

        Keys of `kv_transfer_params` that are for vLLM's connectors, such as addresses, are ignored.
        """
        if extra_args is None:
            return cls()
        if not isinstance(extra_args, Mapping) or extra_args.keys() - {PARAMS}:
            raise ValueError(f"extra_args must be a dict, and can hold only {PARAMS}.")
        params = {} if extra_args.get(PARAMS) is None else extra_args[PARAMS]
        if not isinstance(params, Mapping):
            raise ValueError(f"{PARAMS} must be an object.")
        given = {name: params[name] for name in cls._fields if params.get(name) is not None}
        for name, value in given.items():
            kind, wanted = (str, "a string") if name == "numerics" else (bool, "true or false")
            if not isinstance(value, kind):
                raise ValueError(f"{PARAMS}.{name} must be {wanted}.")
        return cls(**given)
