"""Serves GET /health, /version, /v1/models and /metrics."""

from collections.abc import Iterable
from typing import Any

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.engine.metrics import Counter, Gauge, Histogram
from serving.rest import answers
from serving.rest.bodies import Json
from serving.service import Service

FAMILIES = {
    Counter: CounterMetricFamily,
    Gauge: GaugeMetricFamily,
    Histogram: HistogramMetricFamily,
}


async def health(service: Service, request: web.Request) -> web.Response:
    service.check_health()
    return web.Response()


async def version(service: Service, request: web.Request) -> web.Response:
    return answers.small({"version": service.version})


async def models(service: Service, request: web.Request) -> web.Response:
    cards = [_card(service, name) for name in (*service.names, *service.adapters.by_name)]
    return answers.small({"object": "list", "data": cards})


async def model(service: Service, request: web.Request) -> web.Response:
    service.choose_model(name := request.match_info["name"])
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
    } | ({} if name in service.names else {"parent": service.name})


class Collector:
    """Presents the engine's and the server's metrics to Prometheus, with the model's name."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterable[prometheus.Metric]:
        families: dict[str, Any] = {}
        for metric in _all_metrics(self._service):
            labels = {"model_name": self._service.name} | metric.labels
            empty = FAMILIES[type(metric)](metric.name, "", labels=list(labels))
            add = families.setdefault(metric.name, empty).add_metric
            if isinstance(metric, Histogram):
                add(labels.values(), list(metric.buckets.items()), metric.sum)
            else:
                add(labels.values(), metric.value)
        return families.values()


def _all_metrics(service: Service) -> list[Any]:
    cache = {
        "block_size": str(PAGE_TOKENS),
        "num_gpu_blocks": str(service.capacity.entry_pages),
        "enable_prefix_caching": str(service.capacity.caches_prefixes),
    }
    return [
        *service.llm.get_metrics(),
        Gauge("vllm:cache_config_info", cache, 1),
        Gauge("dsv4:requests_in_flight", value=service.in_flight),
        Gauge("dsv4:request_body_bytes", value=service.calls.held_bytes),
        Counter("dsv4:compilations", value=service.compilations.count),
    ]
