"""A real model's tool loop. It downloads 3.4 GB."""

import json
import re
import subprocess

import pytest
from support import PROGRAM, Endpoint, wait_until

pytestmark = pytest.mark.outside


def tool(name, description, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "Gets the current weather in a city.", "city"),
    tool("read_file", "Returns the contents of a file.", "path"),
]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    log = tmp_path_factory.mktemp("smollm2") / "log"
    command = [PROGRAM, "serve", "--model", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "--context", "2048"], stderr=file)

    def port():
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", log.read_text())

    try:
        wait_until(lambda: process.poll() is not None or port(), seconds=3600)
        assert port(), log.read_text()
        yield Endpoint(int(port()[1]))
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("question", "name", "arguments", "result", "fact"),
    [
        ("What is the weather in Oslo?", "get_weather", {"city": "Oslo"}, '{"celsius": 17}', "17"),
        ("Read pin.txt and tell me the PIN.", "read_file", {"path": "pin.txt"}, "PIN=4821", "4821"),
        # For some names, such as notes.txt, an invented absolute path is just as likely.
        ("What is in list.txt?", "read_file", {"path": "list.txt"}, "Buy milk", "milk"),
        ("How warm is it in Lima?", "get_weather", {"city": "Lima"}, '{"celsius": 23}', "23"),
    ],
)
def test_smollm2_calls_a_tool_unprompted_and_answers_from_its_result(
    smollm2, question, name, arguments, result, fact
):
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 80, "timeout": 900}
    messages = [{"role": "user", "content": question}]
    said = smollm2.chat(messages, **options).choices[0].message
    assert said.tool_calls, said.content
    (call,) = said.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)

    messages += [said, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = smollm2.chat(messages, **options).choices[0]
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert fact in answer.message.content
    assert "<tool" not in answer.message.content
