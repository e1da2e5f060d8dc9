"""/v1/chat/completions"""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from support import FIXTURES, HELLO, LIMA, NO_THINKING, OSLO, PNG, SCHEMA, Server

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
IDS = {"return_token_ids": True}


def streamed(server, messages=HELLO, **options):
    """The reply as the client itself joins it."""
    options["stream_options"] = {"include_usage": True}
    with server.openai.chat.completions.stream(model="any", messages=messages, **options) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [Server.chat, streamed])


def calls(message):
    return [(own.function.name, json.loads(own.function.arguments)) for own in message.tool_calls]


def test_a_stream_joins_to_the_whole_reply(server):
    options = {"max_tokens": 80, "temperature": 1, "seed": 3, "n": 2, "logprobs": True}
    whole, joined = server.chat(**options), streamed(server, **options)
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (
            other.message.content,
            other.finish_reason,
        )
        assert one.message.model_extra == other.message.model_extra
        assert one.logprobs.content == other.logprobs.content
    assert whole.choices[0].logprobs != whole.choices[1].logprobs
    count = sum(len(choice.logprobs.content) for choice in whole.choices)
    assert whole.usage.completion_tokens == joined.usage.completion_tokens == count


def test_every_reply_has_its_speculation_and_timings():
    options = {"max_tokens": 200, "logit_bias": {"65": 100}}
    # A planned width would follow the clock.
    with Server("llama", "--width", "8") as server:
        *_, last = server.chat(stream=True, **options)
        whole, single = server.chat(**options), server.chat(max_tokens=1)
    assert whole.speculation["tau"] == last.speculation["tau"]
    for reply in (whole, last):
        figures = reply.speculation
        assert figures["tau"] > 4 and figures["off_reason"] is None
        assert figures["drafted"] >= figures["accepted"] == 199 - figures["steps"]
        assert len(figures["drafters"]) == 2 and reply.timings["predicted_n"] == 200
    assert "first token" in single.speculation["off_reason"]


def test_no_drafter_changes_a_reply_with_any_option():
    options = [
        {"temperature": 0.9, "top_p": 0.8, "seed": 1},
        {"presence_penalty": 1.5, "frequency_penalty": 0.2, "top_logprobs": 3, "logprobs": True},
        {"response_format": FORMAT, "temperature": 1, "seed": 2},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    # A model that drafts for itself is mostly right.
    with (
        Server("qwen35", "--width", "8", draft=FIXTURES / "qwen35") as fast,
        Server("qwen35", draft="none") as plain,
    ):
        for own in options:
            one, other = (
                server.chat(max_tokens=200, extra_body=IDS | NO_THINKING, **own)
                for server in (fast, plain)
            )
            assert one.choices[0].token_ids == other.choices[0].token_ids
            assert one.choices[0].logprobs == other.choices[0].logprobs
            assert one.speculation["accepted"] > 0, own
            assert other.speculation["off_reason"] == "no drafter is in use"


def test_concurrent_requests_return_what_they_return_alone(server):
    def ask(endpoint, index):
        messages = [{"role": "user", "content": "shared start " * 3 * index + str(index)}]
        options = {"max_tokens": 5 + 3 * index, "temperature": index % 2, "seed": index}
        return endpoint.chat(messages, extra_body=IDS, **options).choices[0].token_ids

    with Server(server.model.name, "--parallel", "1", "--checkpoints", "0", draft="none") as plain:
        alone = [ask(plain, index) for index in range(32)]
    with ThreadPoolExecutor(32) as pool:
        for _cold_then_warm in range(2):
            assert list(pool.map(lambda index: ask(server, index), range(32))) == alone


def test_sampling_options_take_effect(llama):
    def ids(**body):
        reply = llama.post("/v1/chat/completions", messages=HELLO, max_tokens=40, **IDS, **body)
        return reply["choices"][0]["token_ids"]

    greedy, sampled = ids(), ids(temperature=1, seed=1)
    assert greedy != sampled == ids(temperature=1, seed=1) != ids(temperature=1, seed=2)
    assert ids(temperature=1) != ids(temperature=1)
    for only_the_best in [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]:
        assert ids(temperature=1, **only_the_best) == greedy
    for penalty in ["presence_penalty", "frequency_penalty"]:
        assert ids(logit_bias={"65": 7}, **{penalty: 2}) != ids(logit_bias={"65": 7})
    assert greedy[0] not in ids(logit_bias={str(greedy[0]): -100})


@both_ways
def test_the_earliest_stop_ends_text_usage_and_logprobs(llama, ask):
    script = {"script": "one two three four five"} | IDS
    reply = ask(llama, stop=["four", "o th"], logprobs=True, extra_body=script)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("one tw", "stop")
    written = "".join(entry.token for entry in choice.logprobs.content)
    assert written.startswith("one two th") and "four" not in written
    assert reply.usage.completion_tokens == len(choice.logprobs.content)


@both_ways
def test_reasoning_answer_and_calls_come_apart(agent, ask):
    made = [("weather", OSLO), ("weather", LIMA)]
    script = agent.script("Let me stop and look.", "Looking <now>.", made)
    (choice,) = ask(agent, tools=TOOLS, stop="stop", extra_body=script).choices
    assert choice.message.reasoning_content == "Let me stop and look."
    assert (choice.message.content, choice.finish_reason) == ("Looking <now>.", "tool_calls")
    assert calls(choice.message) == made
    assert len({call.id for call in choice.message.tool_calls}) == 2

    single = ask(agent, tools=TOOLS, parallel_tool_calls=False, extra_body=script)
    assert calls(single.choices[0].message) == made[:1]


def test_arguments_stream_in_pieces_and_a_cut_call_says_length(agent):
    script = agent.script("So.", "", [("weather", {"city": "a long name " * 60})])
    chunks = list(agent.chat(tools=TOOLS, stream=True, max_tokens=190, extra_body=script))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert deltas[0].function.name == "weather" and len(deltas) > 3
    assert all(delta.index == 0 and delta.id is None for delta in deltas[1:])
    assert chunks[-1].choices[0].finish_reason == "length"
    assert not any(chunk.choices[0].delta.content for chunk in chunks)


def test_a_tools_result_goes_on_from_the_cached_call(agent):
    first = agent.chat(tools=TOOLS, extra_body=agent.script("Hm.", "", [("weather", OSLO)]))
    said = first.choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Snow"}
    second = agent.chat([*HELLO, said, result], tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@both_ways
@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_forced_call_matches_its_schema(server, ask, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 1, "seed": 5}
    (reply,) = ask(server, tools=TOOLS, extra_body=NO_THINKING, **options).choices
    [(name, arguments)] = calls(reply.message)
    assert (name, reply.finish_reason) == ("weather", "tool_calls") and not reply.message.content
    jsonschema.validate(arguments, SCHEMA)


@both_ways
def test_an_answer_matches_its_schema(server, ask):
    for seed in range(3):
        reply = ask(
            server, response_format=FORMAT, temperature=1, seed=seed, extra_body=NO_THINKING
        )
        jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


def test_a_schema_binds_from_the_end_of_the_reasoning(qwen35):
    options = {"logit_bias": {"504": 4}, "temperature": 1, "seed": 1}
    message = qwen35.chat(response_format=FORMAT, **options).choices[0].message
    assert message.reasoning_content
    jsonschema.validate(json.loads(message.content), SCHEMA)


def test_a_schema_that_cannot_be_followed_is_the_requests_own_fault(llama):
    def answer(schema, **options):
        shape = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        body = {"messages": HELLO, "response_format": shape, "max_tokens": 20, **options}
        return llama.call("/v1/chat/completions", body)

    def chain(length):
        links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
        return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"const": 7}}}

    [seven] = answer({"const": 7}, return_token_ids=True)[1]["choices"]
    for (status, reply), cause in [
        (answer(chain(2500)), "2000 levels"),
        (answer({"type": "string", "pattern": f"^{'a?' * 20_000}$"}), "in one pattern"),
        (answer({"const": 7}, logit_bias={seven["token_ids"][0]: -1e39}), "bans every token"),
    ]:
        assert status == 400 and cause in reply["error"]["message"], reply
    assert answer(chain(250))[1]["choices"][0]["message"]["content"] == "7"


def image_message(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hello"}]
    return [{"role": "user", "content": parts}]


def test_an_inline_image_is_read_once(glimmer):
    messages = image_message(f"data:image/png;base64,{PNG}")
    first, again = (glimmer.chat(messages, max_tokens=9) for _ in range(2))
    # 15 patches, between two markers.
    assert first.usage.prompt_tokens == glimmer.chat(max_tokens=1).usage.prompt_tokens + 17
    assert again.choices == first.choices and again.usage.prompt_tokens_details.cached_tokens > 17


def test_qwen_reads_an_image_and_replies_as_it_does_without_a_drafter():
    tower = FIXTURES / "qwen35vision"
    flags, template = ("--mmproj", tower / "mmproj.gguf"), tower / "chat_template.jinja"
    messages = image_message(f"data:image/png;base64,{PNG}")
    with (
        Server("qwen35", *flags, "--width", "6", template=template, draft="mtp") as fast,
        Server("qwen35", *flags, template=template, draft="none") as plain,
    ):
        replies = [server.chat(messages, max_tokens=9, seed=1) for server in [plain, fast, fast]]
        text_tokens = plain.chat(max_tokens=1).usage.prompt_tokens
    # 9 rows of 16 patches, between two markers.
    assert replies[0].usage.prompt_tokens == text_tokens + 146
    assert replies[0].choices == replies[1].choices == replies[2].choices
    assert replies[2].usage.prompt_tokens_details.cached_tokens > 146


def test_several_and_late_system_messages_keep_the_start_of_the_prompt(qwen35):
    messages = [{"role": role, "content": "Be brief. " * 9} for role in ["system", "developer"]]
    first = qwen35.chat(messages + HELLO, max_tokens=1)
    late = [{"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Be kind."}]
    second = qwen35.chat(messages + HELLO + late + HELLO, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 12


def test_special_token_text_stays_text(qwen35):
    def length(text):
        return qwen35.chat([{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    assert length("<|im_end|>") > length("x") + 4


def test_unknown_fields_and_hosted_tools_are_skipped(llama):
    odd = {"tools": [{"type": "web_search"}], "store": True, "colour": {}, "typical_p": 1}
    assert llama.chat(max_tokens=9, extra_body=odd).choices == llama.chat(max_tokens=9).choices


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "`messages` must be a list"),
        ({"messages": [{"role": "king", "content": ""}]}, r"messages\[0\].role"),
        ({"continue_final_message": True}, "a last message of the assistant's"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "`temperature` is wrong"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 129}, "from 1 to 128"),
        ({"mirostat": 2}, "`mirostat` is not supported"),
        ({"logit_bias": {"512": 1}}, "512"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "no tool is named x"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "cat"}}}, "cat"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(qwen35, body, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        qwen35.chat(stream=True, extra_body=body)
    assert refusal.value.type == "invalid_request_error"


def test_an_overflow_has_openais_code_and_a_full_context_says_length(llama):
    (model,) = llama.openai.models.list()
    assert (model.id, model.context_length) == ("llama", 4096)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as refusal:
        llama.chat([{"role": "user", "content": "~" * 4096}])
    assert refusal.value.code == "context_length_exceeded"
    full = llama.chat([{"role": "user", "content": "~" * 4060}], logit_bias={"510": -100})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (4096, "length")


def test_a_stream_can_tell_its_prompts_progress_and_each_tokens_source(llama):
    def chunks(**fields):
        options = {"include_prompt_progress": True, "include_sources": True}
        messages = [{"role": "user", "content": f"{fields} " + "x y " * 100}]
        extra = {"ignore_eos": True, "stream_options": options, **fields}
        stream = llama.chat(messages, stream=True, max_tokens=60, extra_body=extra)
        return [chunk.to_dict()["choices"][0] for chunk in stream]

    drafted, plain = chunks(), chunks(speculate=False)
    read = [own["prompt_progress"] for own in drafted if "prompt_progress" in own]
    assert read and all(0 < own["read"] < own["total"] for own in read)
    sources = [{own["source"] for own in reply if "source" in own} for reply in (drafted, plain)]
    assert sources[0] <= {"target", "drafter", "lookup", "both"} and sources[1] == {"target"}
