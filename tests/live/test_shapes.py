"""What SillyTavern and Open WebUI make of the user's words: a command is found in every shape, and runs once.

Each chat begins with a cat that drawthru drew. The tests share one drawthru and one browser, and count new pictures.
"""

import json
import shutil

import pytest
from harness import LINK, fetch, need, proxy, red_png, small_workflows, until, user
from playwright.sync_api import sync_playwright

CAT, FOX = "!draw a cat", "!draw a fox"
SLOW = "!draw an owl --size 256x256 --steps 150"
NOTES = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Foxes are red.\n\nThey live in dens.\n"}
ORDERS = NOTES | {"buffer": b"!draw a wolf\n\nThat is how to ask. Or so:\n\n!draw a bear\n"}
PHOTO = {"name": "red.png", "mimeType": "image/png", "buffer": red_png()}


class Drawings:
    """The pictures that drawthru has drawn since this was made."""

    def __init__(self, drawthru):
        self.folder = drawthru.folder / "pictures"
        self.before = set(self.folder.glob("*.json"))

    def prompts(self):
        records = set(self.folder.glob("*.json")) - self.before
        return [json.loads(record.read_text())["settings"]["prompt"] for record in records]


@pytest.fixture(scope="module")
def drawthru():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as running:
        yield running


@pytest.fixture(scope="module")
def cat(drawthru):
    reply = drawthru.say([user(CAT)], max_tokens=1)
    assert LINK.search(reply)
    return reply


@pytest.fixture
def drawn(drawthru, cat):
    return Drawings(drawthru).prompts


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


def new_page(browser):
    page = browser.new_page(viewport={"width": 1100, "height": 900}, reduced_motion="reduce")
    page.set_default_timeout(180_000)
    return page


def stop_a_command(frontend):
    def drawing():
        frontend.page.wait_for_timeout(50)  # Playwright serves its routes only while it is being called.
        return "an owl" in fetch(f"{need('LIVE_COMFYUI')}/queue").decode()

    frontend.begin(SLOW)
    until(drawing, 180)
    frontend.stop()
    until(lambda: not drawing(), 180)


class SillyTavern:
    """Ada's chat with Bo, or with Bo and Cy. No setting is saved, and `close` removes the characters."""

    def __init__(self, page, base):
        def connected(route):
            response = route.fetch()
            body = response.json()
            settings = json.loads(body["settings"]) | {"firstRun": False, "main_api": "openai", "username": "Ada"}
            settings |= {"active_character": None, "active_group": None}
            settings["oai_settings"] |= {"chat_completion_source": "custom", "custom_url": base, "custom_model": "any"}
            settings["oai_settings"] |= {"stream_openai": True, "openai_max_tokens": 4}
            route.fulfill(response=response, json=body | {"settings": json.dumps(settings)})

        self.page = page
        page.route("**/api/settings/get", connected)
        page.route("**/api/settings/save", lambda route: route.fulfill(json={}))
        page.route("**/api/horde/**", lambda route: route.fulfill(json=[]))
        page.goto(need("LIVE_SILLYTAVERN"))
        page.wait_for_function("window.SillyTavern?.getContext")
        self.run("await new Promise(ready => st.eventSource.once(st.eventTypes.APP_READY, ready))")
        self.run("document.querySelector('#api_button_openai').click()")
        page.wait_for_function("SillyTavern.getContext().onlineStatus != 'no_connection'")
        self.avatars = [
            self.post("characters/create", ch_name=name, file_name=f"shapes-{name}", first_mes=greeting)
            for name, greeting in [("Bo", "Hello."), ("Cy", "")]
        ]
        # With the manual strategy, only the member who is asked speaks.
        group = self.post("groups/create", name="Shapes", members=self.avatars, activation_strategy=2)
        self.group = json.loads(group)["id"]
        self.run("await st.getCharacters()")

    def close(self):
        self.run("await st.executeSlashCommandsWithOptions('/closechat')")
        self.post("groups/delete", id=self.group)
        for avatar in self.avatars:
            self.post("characters/delete", avatar_url=avatar, delete_chats=True)

    def run(self, script, **values):
        names = ", ".join(values)
        return self.page.evaluate(f"async ({{{names}}}) => {{ const st = SillyTavern.getContext(); {script} }}", values)

    def post(self, path, **body):
        return self.run(
            """const options = {method: 'POST', headers: st.getRequestHeaders(), body: JSON.stringify(body)};
            return (await fetch(`/api/${path}`, options)).text()""",
            path=path,
            body=body,
        )

    def open(self, group=False):
        """An empty chat but for Bo's greeting, with the default settings."""
        self.page.wait_for_function("import('/script.js').then(script => !script.isChatSaving)")
        self.in_group = group
        if group:
            self.run("await (await import('/scripts/group-chats.js')).openGroupById(id)", id=self.group)
        else:
            self.run("await st.selectCharacterById(st.characters.findIndex(c => c.avatar == bo))", bo=self.avatars[0])
        self.run("st.chat.length = 1; await st.clearChat(); await st.printMessages()")
        self.set()

    def seed(self, reply):
        self.run(
            """const bo = {name: 'Bo', original_avatar: avatar, is_user: false, mes: reply};
            st.chat.push({name: 'Ada', is_user: true, mes: command, extra: {}});
            st.chat.push({...bo, extra: {reasoning: '[drawthru] Drawing'}});
            st.chat.slice(-2).forEach(message => st.addOneMessage(message))""",
            avatar=self.avatars[0],
            command=CAT,
            reply=reply,
        )

    def set(self, names=False, processing="", note="", role="system", start="", prefill=False, reasoning=False):
        self.run(
            """Object.assign(st.chatCompletionSettings, completion);
            Object.assign(st.chatMetadata, note);
            st.powerUserSettings.user_prompt_bias = start;
            st.powerUserSettings.reasoning.add_to_prompts = reasoning""",
            completion={
                "names_behavior": 2 if names else 0,
                "custom_prompt_post_processing": processing,
                "continue_prefill": prefill,
            },
            note={
                "note_prompt": note,
                "note_role": ["system", "user", "assistant"].index(role),
                "note_position": 1,
                "note_depth": 0,
                "note_interval": 1,
            },
            start=start,
            reasoning=reasoning,
        )
        self.run("$('#extension_floating_prompt').val(note)", note=note)

    def attach(self, file):
        self.page.locator("#file_form_input").set_input_files(file)

    def begin(self, text="", kind="normal", speaker=0):
        with self.page.expect_request("**/chat-completions/generate") as request:
            self.run(
                """document.querySelector('#send_textarea').value = text;
                const options = avatar ? {force_chid: st.characters.findIndex(c => c.avatar == avatar)} : {};
                window.answered = st.generate(kind, options)""",
                text=text,
                kind=kind,
                avatar=self.in_group and self.avatars[speaker],
            )
        return request.value

    def say(self, text="", **how):
        response = self.begin(text, **how).response()
        assert response.ok, response.text()
        self.run("await window.answered")

    def stop(self):
        self.run("st.stopGeneration(); await window.answered.catch(() => {})")

    def summarise(self, builder, last_words):
        """Summarises up to `last_words`. The raw builder leaves out the newest message, so it gets one more."""
        with self.page.expect_response("**/chat-completions/generate") as response:
            self.run(
                """for (const mes of [words, 'One moment.']) st.chat.push({name: 'Ada', is_user: true, mes, extra: {}});
                if (!builder) st.chat.pop();
                const memory = st.extensionSettings.memory, before = {...memory};
                Object.assign(memory, {source: 'main', prompt_builder: builder});
                await st.executeSlashCommandsWithOptions('/summarize').catch(() => {});  // An empty summary throws.
                Object.assign(memory, before)""",
                builder=builder,
                words=last_words,
            )
        assert response.value.ok


@pytest.fixture(scope="module")
def sillytavern(browser, drawthru):
    need("LIVE_SILLYTAVERN")
    with new_page(browser) as page:
        frontend = SillyTavern(page, f"{drawthru.url}/v1")
        yield frontend
        frontend.close()


@pytest.fixture
def tavern(sillytavern, cat):
    def open_chat(group=False, **settings):
        sillytavern.open(group)
        sillytavern.seed(cat)
        sillytavern.set(**settings)
        return sillytavern

    return open_chat


def variants(**cases):
    return pytest.mark.parametrize("settings", cases.values(), ids=cases)


STRICT, SINGLE = {"processing": "strict"}, {"processing": "single"}
NAMES = {"names": True}
PROCESSING = variants(default={}, strict=STRICT, single=SINGLE)
ASIDE = {"note": "[Keep it short.]"}


# A note without brackets is left out where it arrives as the user's own text: nothing tells the two apart.
@variants(
    default={},
    names=NAMES,
    merge={"processing": "merge"},
    merge_names={"processing": "merge"} | NAMES,
    strict=STRICT,
    strict_names=STRICT | NAMES,
    single=SINGLE,
    single_names=SINGLE | NAMES,
    system_note=ASIDE,
    user_note=ASIDE | {"role": "user"},
    assistant_note=ASIDE | {"role": "assistant"},
    plain_system_note={"note": "Keep it short."},
    plain_assistant_note={"note": "Keep it short.", "role": "assistant"},
    strict_system_note=STRICT | ASIDE,
    strict_user_note=STRICT | ASIDE | {"role": "user"},
    strict_assistant_note=STRICT | ASIDE | {"role": "assistant"},
    single_note=SINGLE | ASIDE,
    start_reply={"start": "Sure,"},
    single_start_reply=SINGLE | {"start": "Sure,"},
    reasoning_in_prompts={"reasoning": True},
)
def test_sillytavern_command(tavern, drawn, settings):
    tavern(**settings).say(FOX)
    assert drawn() == ["a fox"]


@PROCESSING
def test_sillytavern_group_draws_for_its_first_speaker_only(tavern, drawn, settings):
    chat = tavern(group=True, **settings)
    chat.say(FOX)
    assert drawn() == ["a fox"]
    chat.say(speaker=1)
    assert drawn() == ["a fox"]


@pytest.mark.parametrize("file", [NOTES, PHOTO], ids=["text", "image"])
@variants(default={}, single=SINGLE)
def test_sillytavern_command_with_an_attachment(tavern, drawn, settings, file):
    chat = tavern(**settings)
    chat.attach(file)
    chat.say(FOX)
    assert drawn() == ["a fox"]


def test_sillytavern_command_inside_a_file(tavern, drawn):
    chat = tavern()
    # It puts a file's text before the user's with no mark, so a file that begins with a command looks typed.
    chat.attach(ORDERS | {"buffer": b"A manual.\n\n" + ORDERS["buffer"]})
    chat.say("What is this?")
    assert drawn() == []


@pytest.mark.parametrize("prefill", [False, True], ids=["nudge", "prefill"])
@PROCESSING
def test_sillytavern_continue(tavern, drawn, settings, prefill):
    tavern(prefill=prefill, reasoning=True, **settings).say(kind="continue")
    assert drawn() == []


@PROCESSING
def test_sillytavern_impersonate_after_a_stopped_command(tavern, drawn, settings):
    chat = tavern()
    stop_a_command(chat)
    chat.set(**settings)
    chat.say(kind="impersonate")
    assert drawn() == []


@variants(default={}, single=SINGLE)
def test_sillytavern_message_after_a_stopped_command(tavern, drawn, settings):
    chat = tavern()
    stop_a_command(chat)
    chat.set(**settings)
    chat.say("Never mind.")
    assert drawn() == []


@pytest.mark.parametrize("builder", [0, 1], ids=["classic", "raw"])
@variants(default={}, single=SINGLE)
def test_sillytavern_summary(tavern, drawn, settings, builder):
    chat = tavern(**settings)
    chat.summarise(builder, last_words=FOX)
    assert drawn() == []


class OpenWebUI:
    """A chat in Open WebUI. `close` puts back the settings that `open` changes."""

    def __init__(self, page, base):
        self.page, self.url, self.token = page, need("LIVE_OPEN_WEBUI"), None
        self.token = self.api("/api/v1/auths/signin", {"email": "", "password": ""})["token"]
        self.saved, self.original = self.api("/api/v1/configs/export"), {}
        connection = {"OPENAI_API_BASE_URLS": [base], "OPENAI_API_KEYS": ["any"], "OPENAI_API_CONFIGS": {}}
        self.api("/openai/config/update", connection | {"ENABLE_OPENAI_API": True})
        self.model = self.api("/api/models?refresh=true")["data"][0]["id"]
        page.add_init_script(f"localStorage.token = {json.dumps(self.token)}")

    def close(self):
        self.api("/api/v1/configs/import", {"config": self.original})
        self.api("/api/v1/users/user/settings/update", {"ui": {"showChangelog": False, "params": {}}})

    def api(self, path, body=None):
        return json.loads(fetch(f"{self.url}{path}", body, self.token))

    def configure(self, config):
        self.original |= {key: self.saved[key] for key in config}
        self.api("/api/v1/configs/import", {"config": self.original | config})

    def open(self, reply=None, calling="native", tasks=False, config=None):
        """A new chat, or one in which `reply` has answered the command for the cat."""
        side = {f"task.{task}.enable": tasks for task in ["title", "tags", "follow_up"]}
        side |= {"task.model.params": {"max_tokens": 4}}
        self.configure(side | {"rag.bypass_embedding_and_retrieval": True} | (config or {}))
        params = {"function_calling": calling, "max_tokens": 4}
        self.api("/api/v1/users/user/settings/update", {"ui": {"showChangelog": False, "params": params}})
        path = "/"
        if reply:
            asked = {"id": "asked", "parentId": None, "childrenIds": ["answered"], "role": "user", "content": CAT}
            answered = {"id": "answered", "parentId": "asked", "childrenIds": [], "role": "assistant", "content": reply}
            answered |= {"model": self.model, "done": True}
            history = {"currentId": "answered", "messages": {"asked": asked, "answered": answered}}
            chat = {"title": "Shapes", "models": [self.model], "history": history, "messages": [asked, answered]}
            path = f"/c/{self.api('/api/v1/chats/new', {'chat': chat})['id']}"
        self.page.goto(f"{self.url}{path}")
        self.page.locator("#continue-response-button" if reply else "#chat-input").wait_for()

    def attach(self, file):
        with self.page.expect_response(lambda response: "/process/status" in response.url) as status:
            self.page.locator("input[type=file][multiple]").first.set_input_files(file)
        status.value.finished()

    def use_code_interpreter(self):
        self.page.locator("#integration-menu-button").click()
        self.page.get_by_text("Code Interpreter", exact=True).click()
        self.page.keyboard.press("Escape")

    def press(self, button):
        with self.page.expect_response("**/api/chat/completions") as response:
            self.page.locator(button).click()
        self.chat = response.value.json().get("chat_id") or response.value.request.post_data_json["chat_id"]

    def begin(self, text):
        self.page.locator("#chat-input").fill(text)
        self.press("#send-message-button")

    def wait(self):
        until(lambda: not self.api(f"/api/tasks/chat/{self.chat}")["task_ids"], 600)
        self.page.locator("#continue-response-button").wait_for()

    def say(self, text):
        self.begin(text)
        self.wait()

    def go_on(self):
        self.press("#continue-response-button")
        self.wait()

    def stop(self):
        self.page.get_by_label("Stop").last.click()
        self.wait()


@pytest.fixture(scope="module")
def webui(browser, drawthru):
    need("LIVE_OPEN_WEBUI")
    with new_page(browser) as page:
        frontend = OpenWebUI(page, f"{drawthru.url}/v1")
        yield frontend
        frontend.close()


# Where the way of calling functions makes no difference, "legacy" spares the model 25 KB of tools.
CALLING = pytest.mark.parametrize("calling", ["native", "legacy"])


def test_open_webui_command_with_a_title_tags_and_follow_ups(webui, drawn):
    webui.open(tasks=True)
    webui.say(FOX)
    assert drawn() == ["a fox"]


@pytest.mark.parametrize("files", [[], [NOTES], [PHOTO], [NOTES, PHOTO]], ids=["alone", "text", "image", "both"])
@CALLING
def test_open_webui_command(webui, cat, drawn, calling, files):
    webui.open(cat, calling)
    for file in files:
        webui.attach(file)
    webui.say(FOX)
    assert drawn() == ["a fox"]


@CALLING
def test_open_webui_command_with_the_code_interpreter(webui, cat, drawn, calling):
    webui.open(cat, calling)
    webui.use_code_interpreter()
    webui.say(FOX)
    assert drawn() == ["a fox"]


def test_open_webui_command_with_compaction(webui, cat, drawn):
    config = {"chat.context_compaction.enable": True, "chat.context_compaction.token_threshold": 10}
    webui.open(cat, "legacy", config=config)
    webui.say(FOX)
    assert drawn() == ["a fox"]


@CALLING
def test_open_webui_command_inside_a_file(webui, cat, drawn, calling):
    webui.open(cat, calling)
    webui.attach(ORDERS)
    webui.say("What is this?")
    assert drawn() == []


def test_open_webui_continue(webui, cat, drawn):
    webui.open(cat, "legacy")
    webui.go_on()
    assert drawn() == []


def test_open_webui_message_after_a_stopped_command(webui, cat, drawn):
    webui.open(cat, "legacy")
    stop_a_command(webui)
    webui.say("Never mind.")
    assert drawn() == []
