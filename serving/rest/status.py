"""Serves GET /health, /version, /v1/models and /metrics."""

from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from aiohttp import web

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.engine.metrics import Counter, Gauge, Histogram, Metric
from serving.rest import answers
from serving.rest.bodies import Json
from serving.service import Service


async def health(service: Service, request: web.Request) -> web.Response:
    service.check_health()
    return web.Response()


async def version(service: Service, request: web.Request) -> web.Response:
    return answers.small({"version": service.version})


async def models(service: Service, request: web.Request) -> web.Response:
    return answers.small({"object": "list", "data": [_card(service, it) for it in service.names]})


async def model(service: Service, request: web.Request) -> web.Response:
    service.check_name(name := request.match_info["name"])
    return answers.small(_card(service, name))


async def metrics(service: Service, request: web.Request) -> web.Response:
    registry = prometheus.CollectorRegistry()
    registry.register(Collector(service))
    prometheus.ProcessCollector(registry=registry)
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus.generate_latest(registry), headers=headers)


def _card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "dsv4-jax",
        "max_model_len": service.llm.max_model_len,
    }


class Collector:
    """Presents the engine's and the server's metrics to Prometheus."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[prometheus.Metric]:
        families: dict[str, prometheus.Metric] = {}
        for metric in [*self._service.llm.get_metrics(), *self._server_metrics()]:
            kind = type(metric).__name__.lower()
            family = families.setdefault(metric.name, prometheus.Metric(metric.name, "", kind))
            labels = {"model_name": self._service.name} | metric.labels
            for suffix, more, value in _samples(metric):
                family.add_sample(metric.name + suffix, labels | more, value)
        yield from families.values()

    def _server_metrics(self) -> list[Metric]:
        service = self._service
        cache = {
            "block_size": str(PAGE_TOKENS),
            "num_gpu_blocks": str(service.capacity.entry_pages),
            "enable_prefix_caching": str(service.capacity.caches_prefixes),
        }
        return [
            Gauge("vllm:cache_config_info", cache, 1),
            Gauge("dsv4:requests_in_flight", value=service.in_flight),
            Gauge("dsv4:request_body_bytes", value=service.calls.held_bytes),
            Counter("dsv4:compilations", value=service.compilations.count),
        ]


def _samples(metric: Any) -> Iterator[tuple[str, dict[str, str], float]]:
    if isinstance(metric, Histogram):
        buckets = metric.buckets
        yield from (("_bucket", {"le": bound}, count) for bound, count in buckets.items())
        yield "_count", {}, buckets["+Inf"]
        yield "_sum", {}, metric.sum
    else:
        yield "_total" if isinstance(metric, Counter) else "", {}, metric.value
