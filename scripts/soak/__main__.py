"""python -m scripts.soak [--only mix|neighbours] [--requests N] [flags of `dsv4 serve`]"""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from scripts.soak import isolation
from scripts.soak.callers import Callers
from scripts.soak.cases import make_cases
from scripts.soak.process import ServerProcess, wait_until

MIX = ["good"] * 8 + ["cancelled", "malformed"]
REQUESTS_A_CASE, CALLERS, ROUNDS = 16, 32, 5
MEMORY_GROWTH_MIB = 16  # from the leanest round to the last: what compiling took is freed late


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.soak", usage=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["mix", "neighbours"])
    args, server_flags = parser.parse_known_args()
    verdicts = {}
    if args.only != "neighbours":
        verdicts |= _mix(args, server_flags)
    if args.only != "mix":
        verdicts |= isolation.measure(server_flags)
    for claim, holds in verdicts.items():
        print(f"{'pass' if holds else 'FAIL'}: {claim}")
    return 0 if all(verdicts.values()) else 1


def _mix(args: argparse.Namespace, server_flags: list[str]) -> dict[str, bool]:
    rng = Random(args.seed)
    cases = make_cases(rng, max(1, args.requests // REQUESTS_A_CASE))
    kinds = [MIX[index % len(MIX)] for index in range(args.requests)]
    rng.shuffle(kinds)

    with ServerProcess("nano", *server_flags) as server, ThreadPoolExecutor(CALLERS) as pool:
        callers, faults, memory, start = Callers(server), [], [], time.monotonic()
        for turn in range(ROUNDS):
            calls = [
                pool.submit(getattr(callers, kind), rng.choice(cases), Random(rng.random()))
                for kind in kinds[turn::ROUNDS]
            ]
            faults += filter(None, (call.exception() for call in calls))
            wait_until(server.is_idle)  # every page is free, or this raises
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
            print(
                f"Round {turn + 1}: {len(faults)} faults so far, {memory[-1]:.1f} MiB", flush=True
            )
        print(f"Sent {dict(Counter(kinds))} in {time.monotonic() - start:.0f} s.")
        for name in ("generation_tokens", "prefix_cache_hits", "num_preemptions"):
            print(f"{name}: {server.metric(f'vllm:{name}_total'):.0f}")
        print(
            f"aborted: {server.metric('vllm:request_success_total', finished_reason='abort'):.0f}"
        )
        verdicts = {
            "Every answer equals its plain run, and every refusal came": not faults,
            "Nothing was compiled": not server.metric("dsv4:compilations_total"),
            "Memory is flat": memory[-1] - min(memory) <= MEMORY_GROWTH_MIB,
            "The log has no traceback": "Traceback" not in server.log,
        }
        if not all(verdicts.values()):
            print(*map(repr, faults[:10]), server.log[-20_000:], sep="\n", file=sys.stderr)
    return verdicts


if __name__ == "__main__":
    sys.exit(main())
