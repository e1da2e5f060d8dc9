"""/v1/responses, as Codex uses it."""

import json

import jsonschema
import openai
import pytest
from support import HELLO, NO_THINKING, OSLO, PNG, SCHEMA

WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}


def whole(server, **options):
    return server.openai.responses.create(model="any", **options)


def streamed(server, **options):
    """Checks that the deltas make the items, and the items the response."""
    with server.openai.responses.stream(model="any", **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    for item in response.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        text = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert "".join(deltas) == (text or item.content[0].text)
    return response


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_a_turn_of_codex_and_the_next(agent, ask):
    patch = '*** Begin Patch\n+say("é")\n*** End Patch\n'
    script = agent.script("Hm.", "", [("weather", OSLO), ("apply_patch", {"input": patch})])
    history = [{"role": "developer", "content": text} for text in ["Be brief.", "Ask first."]]
    history.append({"role": "user", "content": [{"type": "input_text", "text": ask.__name__}]})
    options = {
        "instructions": "You write code.",
        "tools": [WEATHER, PATCH, {"type": "web_search"}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
    }
    first = ask(agent, input=history, extra_body=script, **options)
    thought, call, custom = first.output
    assert (first.status, thought.content[0].text) == ("completed", "Hm.")
    assert (call.name, json.loads(call.arguments)) == ("weather", OSLO)
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert first.usage.output_tokens_details.reasoning_tokens > 0 and first.speculation["steps"]

    history += [
        *(item.to_dict() for item in first.output),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"role": "developer", "content": "The sandbox has changed."},
    ]
    second = ask(agent, input=history, extra_body=agent.script("So.", "All done."), **options)
    assert second.output_text == "All done."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@both_ways
def test_a_schema_and_a_forced_call(server, ask):
    format = {"type": "json_schema", "name": "trip", "schema": SCHEMA}
    answer = ask(server, input="Hi", text={"format": format}, extra_body=NO_THINKING)
    jsonschema.validate(json.loads(answer.output_text), SCHEMA)
    forced = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}}
    (call,) = ask(server, input="Hi", extra_body=NO_THINKING, **forced).output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


@both_ways
def test_the_limit_makes_it_incomplete(llama, ask):
    reply = ask(llama, input=HELLO, max_output_tokens=20)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert reply.output_text == llama.chat(max_tokens=20).choices[0].message.content


def test_an_image_counts_among_the_input(glimmer):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
    with_image, without = (
        whole(glimmer, input=[{"role": "user", "content": parts}], max_output_tokens=1).usage
        for parts in ([image], [])
    )
    assert with_image.input_tokens == without.input_tokens + 17


def test_errors_have_the_form_that_codex_looks_for(llama):
    with pytest.raises(openai.BadRequestError, match="stores responses"):
        whole(llama, input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError) as refusal:
        whole(llama, input="~" * 5000)
    assert refusal.value.code == "context_length_exceeded"
    *_, last = whole(llama, input="~" * 5000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
