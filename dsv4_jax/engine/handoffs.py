"""Hands a prompt's pages to a server that will decode it, and holds the answer until that is done.

The pages go to the tiers as any others do, while the prompt is computed. A handoff then asks the
shared tiers whether they have them all, and writes those that they lack again. It keeps no page
allocated, so a slow store delays only the answers that wait for it.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from absl import logging

from dsv4_jax.cache.keys import PageKey, keys_to_resume
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.config.kv_transfer import TransferParams
from dsv4_jax.engine.metrics import Metrics
from dsv4_jax.engine.request import Request
from dsv4_jax.scheduler.scheduler import Scheduler
from dsv4_jax.tiers import Tiers

REWRITE_BYTES = 128 << 20  # the most between two checks, which is well within a tier's backlog


@dataclass
class _Handoff:
    keys: list[PageKey]  # all that resuming at the prompt's last page boundary needs
    numerics: str = ""  # under which the checks look
    checks: list[Future[list[PageKey]]] = field(default_factory=list)  # what each tier lacks
    lacked: int | None = None  # how many pages the checks before these found lacking

    def check(self, tiers: Tiers) -> None:
        self.numerics, self.checks = tiers.numerics.hex(), tiers.find_lacking(self.keys)


class Handoffs:
    """Keeps the requests whose choices have ended, until the shared tiers have their pages."""

    def __init__(self, metrics: Metrics, window: int) -> None:
        self._outcomes, self._window = metrics.handoffs, window
        self.pending: dict[Request, _Handoff] = {}

    def checks(self) -> list[Future[Any]]:
        """Returns the checks that the tiers have yet to answer."""
        return [x for handoff in self.pending.values() for x in handoff.checks if not x.done()]

    def after_last_choice(self, request: Request, tiers: Tiers) -> None:
        """Starts the request's handoff, or counts one that it received, unless it was cut short."""
        if any(choice.finish_reason not in ("stop", "length") for choice in request.choices):
            return
        transfer = request.compiled.transfer
        if transfer.do_remote_prefill and not request.reports_on_prompt:
            self._count_received(request, tiers)
        if transfer.do_remote_decode:
            keys = keys_to_resume(request.choices[0].sequence.prompt_hashes, self._window)
            self.pending[request], request.handing_off = _Handoff(keys), True
            self.pending[request].check(tiers)

    def collect(self, tiers: Tiers, scheduler: Scheduler) -> list[Request]:
        """Takes in what the tiers have answered, and returns the requests that have finished."""
        requests = list(self.pending)
        for request in requests:
            try:
                if self._advance(self.pending[request], tiers, scheduler):
                    numerics = self.pending[request].numerics
                    answer = TransferParams(do_remote_prefill=True, numerics=numerics)
                    self._end(request, "stored", answer._asdict())
            except OSError as error:
                logging.warning("Request %r could not hand its pages over. %s", request.id, error)
                self.fail(request, str(error))
        return [request for request in requests if request.finished]

    def fail(self, request: Request, cause: str) -> None:
        """Ends a request's handoff, if it has one, and tells the decoder to compute the prompt."""
        if request in self.pending:
            self._end(request, "failed", TransferParams()._asdict() | {"error": cause})

    def _advance(self, handoff: _Handoff, tiers: Tiers, scheduler: Scheduler) -> bool:
        """Returns whether every shared tier has every page. Raises OSError if one never will."""
        if not all(check.done() for check in handoff.checks):
            if any(tier.is_stalled for tier in tiers.shared):
                raise OSError("A tier has stopped answering.")
            return False
        found = [key for check in handoff.checks for key in check.result()]
        if not found:
            return True
        if handoff.lacked is not None and len(found) >= handoff.lacked:
            raise OSError("A tier does not keep the pages. It is too small, or too far behind.")
        handoff.lacked = len(found)
        lacking = tiers.first_pages(dict.fromkeys(found), REWRITE_BYTES)
        for index, replica in enumerate(scheduler.replicas):
            tiers.save(index, cached := replica.prefixes.locate(lacking))
            lacking = [key for key in lacking if key not in cached]
        if lacking:
            raise OSError("A tier lacks pages that the device no longer has.")
        handoff.check(tiers)
        return False

    def _end(self, request: Request, outcome: str, answer: dict[str, Any]) -> None:
        del self.pending[request]
        request.kv_transfer_params, request.handing_off = answer, False
        self._outcomes[outcome].value += 1

    def _count_received(self, request: Request, tiers: Tiers) -> None:
        expected = (len(request.prompt.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS
        missing = expected - (request.cached_tokens or 0)
        self._outcomes["missed" if missing else "received"].value += 1
        if not missing:
            return
        if not tiers.shared:
            cause = "This server has no shared tier."
        elif request.compiled.transfer.numerics not in (None, tiers.numerics.hex()):
            cause = "The other server has other weights, settings, devices or versions."
        else:
            cause = "The tiers did not give them, or their salt or adapter is another."
        message = "Request %r computed %d tokens whose pages had been handed over. %s"
        logging.warning(message, request.id, missing, cause)
