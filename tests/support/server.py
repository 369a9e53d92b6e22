"""Servers for tests, on free ports of this machine: real processes, and threads whose insides a test can reach."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2
import openai
import psutil
import tokenizers
import transformers
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving import front_flags, serving
from tensorrt_llm.serve.app import make_app
from tensorrt_llm.serve.hosting import bind, make_server
from tensorrt_llm.serve.settings import ServerSettings
from tests.support.models import save_tiny

SPECIAL = ["<|start|>", "<|end|>", "<|python_tag|>"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Answer in <tool_call>.{% endif %}{{ greeting }}"
    "{% for m in messages %}{% if m.role == 'tool' and not m.tool_call_id %}{{ raise_exception('whose result?') }}"
    "{% endif %}<|start|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% if thinking %}<think>\n{% endif %}{% endif %}"
)


def byte_tokenizer(merges=(), special=(), template=TEMPLATE):
    """Each byte is a token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: i for i, text in enumerate([*alphabet, *map("".join, merges)])}, list(merges))
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*SPECIAL, *special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)


def save_byte_tokenizer(folder, merges=()):
    byte_tokenizer(merges).save_pretrained(folder)


def save_tiny_chat(folder):
    """Its answers are full of broken characters."""
    save_byte_tokenizer(folder)
    return save_tiny(folder, "llama", head_dim=32, vocab_size=264, eos_token_id=257, max_position_embeddings=2048)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@dataclass
class Server:
    url: str
    key: str = "unused"
    process: Any = None
    llm: Any = None

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)
        self.options = {"base_url": f"{self.url}/v1", "api_key": self.key, "max_retries": 0}
        self.client = openai.OpenAI(**self.options)

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **fields)

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=self.model, messages=messages, **fields)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/prometheus/metrics").text)
        return {
            ":".join([sample.name.removeprefix("trtllm_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }


@contextmanager
def held(llm, monkeypatch):
    """The engine takes a step only when the test lets it."""
    runner, steps = llm._engine.runner, threading.Semaphore(0)
    step = runner.run
    monkeypatch.setattr(runner, "run", lambda batch: steps.acquire(timeout=120) and step(batch))
    try:
        yield steps
    finally:
        steps.release(10**6)


def command(name):
    return str(Path(sys.executable).with_name(name))


def free_port():
    with bind("127.0.0.1", 0) as listener:
        return listener.getsockname()[1]


def children_of(process):
    """A function that gives those of its present descendants that are still running."""
    found = psutil.Process(process.pid).children(recursive=True)

    def is_alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return lambda: list(filter(is_alive, found))


@contextmanager
def process_server(log, *arguments, key=None):
    with serving(log, *arguments, "--port=0", *(["--api_key", key] if key else [])) as (url, process):
        yield Server(url, key or "unused", process)


@contextmanager
def front_server(folder, context, generation, *flags, key="unused"):
    urls = ([each.url for each in servers] for servers in (context, generation))
    with serving(folder / "front.log", *front_flags(folder / "front.yaml", *urls), *flags) as (url, process):
        yield Server(url, key, process)


@contextmanager
def thread_server(llm, **settings):
    server_settings = ServerSettings(**settings)
    server = make_server(make_app(llm, server_settings), server_settings)
    with llm, bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Server("http://{}:{}".format(*listener.getsockname()), settings.get("api_key", "unused"), llm=llm)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def both_ways(server, **fields):
    """The message, after checking that the client makes the same of the stream."""
    fields = {"model": server.model, "messages": [{"role": "user", "content": "Hi"}], "seed": 1, **fields}
    (whole,) = server.client.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)

    def essence(choice):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
        thought = getattr(choice.message, "reasoning_content", None)
        return thought, choice.message.content or None, calls, choice.finish_reason

    assert essence(whole) == essence(state.current_completion_snapshot.choices[0])
    return essence(whole)
