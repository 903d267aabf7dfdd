"""Runs each part of the product that has a library of its own, for scripts/check_floors.

It takes a scratch folder, and needs nothing but what a user installs.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import dsv4_jax
import serving
from dsv4_jax import LLM, SamplingParams, StructuredOutputsParams
from dsv4_jax.client import Client

DSV4 = sys.executable, "-m", "serving.cli"
SMALL = "--max-num-batched-tokens", "16", "--max-model-len", "512"
QUESTION = [{"role": "user", "content": "What is 47 + 38?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=64)
# These need an extra, or the later JAX that comes with an accelerator's.
NOT_IMPORTED = re.compile(r"__main__|hugging_face|\.tpu$|bench\.(kernels|peers|sides)")


def import_everything():
    for package in (dsv4_jax, serving):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not NOT_IMPORTED.search(module.name):
                importlib.import_module(module.name)


def convert_and_generate(scratch):
    subprocess.run([*DSV4, "convert", scratch / "converted"], check=True)
    tiers = [f"dir:{scratch}/pages"]
    llm = LLM(scratch / "converted", max_num_batched_tokens=16, max_model_len=512, kv_tiers=tiers)
    assert llm.chat(QUESTION, GREEDY)[0].outputs[0].text.endswith("#### 85")
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.chat(QUESTION, choice)[0].outputs[0].text in ("yes", "no")
    llm.update_weights("nano")


def serve_and_compare(scratch):
    command = [*DSV4, "serve", "nano", "--port", "0", "--grpc-port", "0", *SMALL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, target = re.search(r"HTTP at (\S+) .* at (\S+)", server.stdout.readline()).groups()
            body = json.dumps({"messages": QUESTION, "temperature": 0}).encode()
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            assert b"#### 85" in fetch(f"{url}/v1/chat/completions", body).read()
            assert b"vllm:generation_tokens_total" in fetch(f"{url}/metrics").read()
            with Client(target) as client:
                assert client.chat(QUESTION, GREEDY).outputs[0].text.endswith("#### 85")
            (prompts := scratch / "prompts.jsonl").write_text('{"prompt": "The otter swims."}\n')
            sides = url, f"grpc://{target}"
            flags = "--prompts", prompts, "--report", scratch / "report.html"
            subprocess.run([*DSV4, "compare", *sides, *flags], check=True)
        finally:
            server.terminate()
    assert server.returncode == 0


if __name__ == "__main__":
    import_everything()
    convert_and_generate(Path(sys.argv[1]))
    serve_and_compare(Path(sys.argv[1]))
