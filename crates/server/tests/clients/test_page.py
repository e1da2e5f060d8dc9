"""The built-in page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import FIXTURES, NO_THINKING, Server

pytestmark = pytest.mark.outside

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b> "
CODE = 'def greet(name):\n    return "<b>" + name'
MARKDOWN = (
    f"# Title\n\nSome **bold** &amp; `code`.\n\n```python\n{CODE}\n```\n\n3. three\n4. four\n\n"
    "| a |\n|--:|\n| b |\n\n[safe](https://example.org/) [bad](javascript:alert(1)) "
    "[own](/metrics) ![cat](https://example.org/cat.png)"
)
ENDLESS = ("--context", "1000000", "--ignore-eos")
STORED = """() => new Promise((resolve) => {
    indexedDB.open("blockdraft").onsuccess = ({ target }) => {
        const all = target.result.transaction("chats").objectStore("chats").getAll();
        all.onsuccess = () => resolve(all.result);
    };
})"""


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium, program


@pytest.fixture
def browser(chromium, tmp_path):
    """Starts a browser, with the same profile each time. No page may fail or look elsewhere."""
    started, faults = [], []

    def start(**options):
        for earlier in started:
            earlier.close()
        engine, program = chromium
        permissions = ["clipboard-read", "clipboard-write"]
        context = engine.launch_persistent_context(
            tmp_path, executable_path=program, permissions=permissions, **options
        )
        context.on("weberror", lambda failure: faults.append(failure.error))
        context.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        started.append(context)
        return context.pages[0]

    expect.set_options(timeout=30_000)
    yield start
    started[-1].close()
    assert not faults


@pytest.fixture
def page(browser):
    return browser()


@pytest.fixture(scope="module")
def short():
    with Server("llama", "--max-tokens", "6", "--ignore-eos") as server:
        yield server


@pytest.fixture(scope="module")
def fixed_width():
    """A planned width would follow the clock."""
    with Server("qwen35", "--width", "8") as server:
        yield server


def say(page, text):
    page.fill("#input", text)
    page.press("#input", "Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def answered(page, replies):
    expect(page.locator(".assistant")).to_have_count(replies)
    expect(page.locator("#send")).to_be_visible()


def shown(page):
    return page.locator("#log").evaluate("log => log.innerHTML")


def amend_requests(page, fields):
    """Returns the list that the page's own bodies go to."""
    bodies = []

    def amend(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | fields)

    page.route("**/v1/chat/completions", amend)
    return bodies


def test_a_chat_shows_figures_and_sources_and_never_markup(page, fixed_width):
    bodies = amend_requests(page, fixed_width.script("Hm.", MARKUP * 8))
    page.goto(fixed_width.url)
    expect(page.locator("#model")).to_contain_text("lookup")
    for turn in (1, 2):
        say(page, MARKUP)
        answered(page, turn)
    assert [message["role"] for message in bodies[1]["messages"]] == ["user", "assistant", "user"]
    assert float(page.inner_text("#tau")) > 1.5 and float(page.inner_text("#rate")) > 0
    for is_coloured in (False, True):
        page.set_checked("#colour", is_coloured)
        expect(page.locator("#legend")).to_be_visible(visible=is_coloured)
        expect(page.locator(".assistant")).to_have_text([MARKUP * 8] * 2)
        expect(page.locator(".reasoning")).to_have_text(["Hm."] * 2)
        assert page.locator("#log img, #log b").count() == 0 and page.title() == "blockdraft"


def test_each_token_has_the_colour_that_the_legend_gives_its_source(page):
    colours = "all => all.map(own => [own.className, getComputedStyle(own).backgroundColor].join())"
    flags = ("--width", "8", "--max-tokens", "150", "--ignore-eos")
    # It guesses for itself, and is right.
    with Server("llama", *flags, draft=f"{FIXTURES}/llama+lookup") as server:
        page.goto(server.url)
        page.check("#colour")
        say(page, "the the the")
        answered(page, 1)
    legend = set(page.locator("#legend span").evaluate_all(colours))
    used = set(page.locator(".assistant span").evaluate_all(colours))
    assert used <= legend and len(used) >= 3 and len({own.split(",", 1)[1] for own in legend}) == 4


def test_markdown_is_shown_and_its_code_can_be_copied(page, fixed_width):
    amend_requests(page, fixed_width.script("Hm.", MARKDOWN))
    page.goto(fixed_width.url)
    say(page, "Code, please")
    answered(page, 1)
    reply = page.locator(".assistant")
    for selector, text in [
        ("h1", "Title"),
        ("p:has(strong)", "Some bold & code."),
        ("pre .keyword", ["def", "return"]),
        ("ol[start='3'] li", ["three", "four"]),
        ("td", "b"),
        ("a", ["safe", "cat"]),
    ]:
        expect(reply.locator(selector)).to_have_text(text)
    assert reply.locator("img, b").count() == 0
    reply.get_by_role("button", name="Copy").click()
    expect(reply.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def test_chats_survive_new_chat_a_reload_and_a_restart(browser, glimmer):
    page = browser()
    bodies = amend_requests(page, glimmer.script("Hm.", "A *cat*, é."))
    page.goto(glimmer.url)
    page.click("summary")
    page.fill("#system", "Be brief.")
    expect(page.locator("#attach")).to_be_visible()
    page.set_input_files("#files", FIXTURES / "glimmer/image.png")
    expect(page.locator("#attached img")).to_have_count(1)
    say(page, "What is this?")
    answered(page, 1)
    system, question = bodies[0]["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert [part["type"] for part in question["content"]] == ["image_url", "text"]
    first = shown(page)

    press(page, "New chat")
    answered(page, 0)
    page.fill("#system", "")
    say(page, "Second")
    answered(page, 1)
    page.fill("#input", "Half typed")
    expect(page.locator("#chats .open")).to_have_text(["Second", "What is this?"])
    second, stored = shown(page), page.evaluate(STORED)
    page.reload()
    answered(page, 1)
    assert shown(page) == second and page.input_value("#input") == "Half typed"

    page = browser()
    page.goto(glimmer.url)
    press(page, "What is this?")
    answered(page, 1)
    assert shown(page) == first and page.input_value("#system") == "Be brief."
    assert page.evaluate(STORED) == stored and [chat["version"] for chat in stored] == [1, 1]
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete this chat")
    expect(page.locator("#chats .open")).to_have_text(["Second"])


def test_two_tabs_on_one_chat_lose_nothing(page, short):
    page.goto(short.url)
    say(page, "Start")
    answered(page, 1)
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator("#chats li")).to_have_count(1)
    other = page.context.new_page()
    other.goto(page.url)
    for tab, text in [(other, "Left"), (page, "Right")]:
        answered(tab, 1)
        say(tab, text)
        answered(tab, 2)
    expect(page.locator("#chats li")).to_have_count(2)
    assert {chat["messages"][2]["content"] for chat in page.evaluate(STORED)} == {"Left", "Right"}


def test_an_edit_or_a_retry_keeps_the_version_before(page, short):
    bodies = amend_requests(page, {})
    page.goto(short.url)
    for turn, text in enumerate(["One", "Two"], 1):
        say(page, text)
        answered(page, turn)
    press(page, "Retry")
    expect(page.locator(".tools").last).to_contain_text("2/2")
    answered(page, 2)
    assert bodies[2]["messages"] == bodies[1]["messages"]
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Uno")
    press(page, "Send again")
    answered(page, 1)
    assert bodies[3]["messages"] == [{"role": "user", "content": "Uno"}]
    press(page, "Earlier version")
    expect(page.locator(".user")).to_have_text(["One", "Two"])


def test_a_reply_at_its_limit_is_marked_and_can_be_continued(page, short):
    bodies = amend_requests(page, {})
    page.goto(short.url)
    page.check("#colour")
    say(page, "Go on")
    expect(page.locator(".cut")).to_have_text("Cut at the token limit.")
    before = page.text_content(".assistant")
    press(page, "Continue")
    expect(page.locator(".assistant")).not_to_have_text(before)
    answered(page, 1)
    assert page.text_content(".assistant").startswith(before)
    assert bodies[1]["continue_final_message"] and bodies[1]["messages"][1]["content"] == before


def test_a_double_click_is_one_click_and_stop_ends_the_work(page):
    with Server("llama", *ENDLESS) as server:
        bodies = amend_requests(page, {})
        page.goto(server.url)
        page.fill("#input", "Go on")
        page.dblclick("#send")
        expect(page.locator("#rate")).not_to_have_text("–")
        page.fill("#input", "Not yet")
        page.dblclick("#stop")
        server.wait_for("replies_total", 1)
        expect(page.locator(".cut")).to_have_text("Stopped.")
        expect(page.locator("#error")).to_be_hidden()
        assert len(bodies) == 1 and page.input_value("#input") == "Not yet"


def test_a_server_that_has_stopped_is_named_and_no_text_is_lost(page):
    with Server("llama", *ENDLESS) as server:
        page.goto(server.url)
        say(page, "Go on")
        expect(page.locator(".assistant")).not_to_be_empty()
        server.process.kill()
        expect(page.locator("#error")).to_contain_text("stopped, or the connection broke")
    expect(page.locator(".cut")).to_have_text("Cut off.")
    say(page, "Are you there?")
    expect(page.locator("#error")).to_contain_text(f"{server.port} cannot be reached")
    expect(page.locator("#input")).to_have_value("Are you there?")
    expect(page.locator(".user")).to_have_text(["Go on"])


def test_it_asks_for_a_key_says_if_that_is_wrong_and_keeps_the_message(page):
    with Server("llama", "--api-key", "secret", "--max-tokens", "5") as server:
        page.goto(server.url)
        say(page, "Hello")
        expect(page.locator("#error")).to_have_text("Enter this server's API key.")
        for key in ["guess", "sécret"]:
            expect(page.locator("#input")).to_have_value("Hello")
            page.fill("#key", key)
            page.press("#input", "Enter")
            expect(page.locator("#error")).to_contain_text("key is wrong")
        expect(page.locator("#input")).to_have_value("Hello")
        page.fill("#key", "secret")
        page.press("#input", "Enter")
        answered(page, 1)
        expect(page.locator("#error")).to_be_hidden()


def test_a_long_prompt_shows_its_progress_and_comes_back_if_it_is_stopped(page):
    with Server("llama", *ENDLESS) as server:
        page.goto(server.url)
        say(page, text := "x y " * 50_000)
        expect(page.locator("#reading")).to_contain_text("tokens")
        assert 0 < page.locator("progress").evaluate("bar => bar.position") < 1
        page.click("#stop")
        expect(page.locator("#reading")).to_be_hidden()
        assert page.input_value("#input") == text


def test_it_fits_a_phone(browser, fixed_width):
    page = browser(viewport={"width": 320, "height": 640})
    model = {"id": "long" * 60, "drafters": ["/long" * 60], "takes_images": True}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [model]}))
    amend_requests(
        page, fixed_width.script("Hm.", f"{'w' * 90}\n\n```\n{'w' * 90}\n```\n\n{MARKDOWN}")
    )
    page.goto(fixed_width.url)
    say(page, "w" * 200)
    answered(page, 1)
    overflows = (
        "all => all.filter(own => own.scrollWidth > own.clientWidth).map(own => own.tagName)"
    )
    for button in ["Chats", "Chats", "Race"]:
        press(page, button)
        assert page.locator("html, header, nav, main, #log, dialog").evaluate_all(overflows) == []
    assert page.evaluate("document.documentElement.scrollHeight") <= 640


def test_a_race_times_both_ways_and_shows_them_to_be_the_same(page, fixed_width):
    bodies = amend_requests(page, {"max_tokens": 40, "temperature": 1, **NO_THINKING})
    page.goto(fixed_width.url)
    page.fill("#input", "Count")
    press(page, "Race")
    press(page, "Start")
    expect(page.locator("#verdict")).to_contain_text("the same text, token for token")
    expect(page.locator(".lanes small")).to_contain_text(["tokens/s"] * 2)
    expect(page.locator("#plain pre")).to_have_text(page.text_content("#fast pre"))
    assert bodies[1] == bodies[0] | {"speculate": False}
    assert page.locator("#plain span:not(.target)").count() == 0
