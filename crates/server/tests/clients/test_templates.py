"""Prompts from the real models' templates, against Jinja's own rendering of them."""

import json
import os
from datetime import datetime
from pathlib import Path

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support import HELLO, LIMA, OSLO, ROOT, SCHEMA, Server

pytestmark = pytest.mark.outside

LLAMA_CPP = Path(os.environ.get("BLOCKDRAFT_LLAMA_CPP", ROOT / "target/llama-cpp"))
FUNCTION = {"name": "weather", "description": "Météo <now>", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def history(encode):
    cases = [OSLO, {"list": [1, "é", None], "on": True, "off": None, "map": {"a": 1.5}}]
    calls = [
        {
            "id": f"c{at}",
            "type": "function",
            "function": {"name": "weather", "arguments": encode(a)},
        }
        for at, a in enumerate(cases)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
        {"role": "user", "content": " Is it cold?\n"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "Snow"} for call in calls),
    ]


@pytest.fixture(scope="module", params=[("qwen35", "Qwen3.5-4B"), ("glimmer", "muse-glimmer")])
def real(request):
    model, name = request.param
    template = LLAMA_CPP / f"source/models/templates/{name}.jinja"
    if not template.exists():
        pytest.skip("BLOCKDRAFT_LLAMA_CPP names no folder made by third_party/build-llama-cpp.sh")
    with Server(model, template=template) as server:
        yield server


def render(server, **variables):
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    template = environment.from_string((server.model / "chat_template.jinja").read_text())
    usual = {"bos_token": "<|begin_of_text|>", "strftime_now": datetime.now().strftime}
    return template.render(add_generation_prompt=True, **usual, **variables)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False, "reasoning_strength": "low"}])
@pytest.mark.parametrize("turns", [slice(1, 2), slice(4), slice(7)])
def test_the_prompt_is_the_one_that_jinja_renders(real, tools, arguments, turns):
    text = render(real, messages=history(dict)[turns], tools=tools, **arguments)
    ours = {"messages": history(json.dumps)[turns], "chat_template_kwargs": arguments}
    chat = real.post("/v1/chat/completions", tools=tools, max_tokens=1, logprobs=True, **ours)
    raw = real.post("/v1/completions", prompt=real.tokenize(text), max_tokens=1, logprobs=0)
    # The first token's logprob depends on every token of the prompt.
    assert chat["usage"]["prompt_tokens"] == raw["usage"]["prompt_tokens"]
    (entry,) = chat["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"]] == raw["choices"][0]["logprobs"]["token_logprobs"]


def test_a_scripted_turn_is_what_the_template_writes(real):
    script = real.script("Hm.", "", [("weather", OSLO), ("weather", LIMA)])
    first = real.chat(tools=TOOLS, extra_body=script)
    said = first.choices[0].message
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == [OSLO, LIMA]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Snow"} for c in said.tool_calls]
    late = [{"role": "developer", "content": "Be kind."}]
    second = real.chat([*HELLO, said, *results, *late], tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
