"""The official client against real model servers and a real ComfyUI."""

import base64
import io
import json

import openai
import pytest
from harness import LINK, assistant, fetch, need, photo, picture, proxy, red_png, small_workflows, until, user
from PIL import Image


def test_two_pictures_in_one_conversation():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        messages = [user("Draw a red fox.")]
        first = drawthru.say(messages, max_tokens=200, stream_options={"include_usage": True})
        messages += [assistant(first), user("Now draw an owl.")]
        whole = drawthru.client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=200)
        links = [LINK.search(text)[1] for text in (first, whole.choices[0].message.content)]
        assert links[0] != links[1] and all("prompt" not in picture(link).info for link in links)
        assert "owl" in drawthru.record(links[1])["settings"]["prompt"].lower()


def test_the_same_job_twice_gives_a_picture_twice():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        links = [LINK.search(drawthru.say([user("/draw a fox --seed 1")]))[1] for _ in range(2)]
        assert picture(links[0]).tobytes() == picture(links[1]).tobytes()


def test_stop_cancels_the_job():
    def running():
        return json.loads(fetch(f"{need('LIVE_COMFYUI')}/queue"))["queue_running"]

    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        messages = [user("/draw a fox --size 256x256 --steps 150")]
        with drawthru.client.chat.completions.create(model="any", messages=messages, stream=True):
            job = until(running)[0][1]
        until(lambda: not running())
        assert "execution_interrupted" in fetch(f"{need('LIVE_COMFYUI')}/history/{job}").decode()


@pytest.mark.parametrize(("server", "model"), [("LIVE_UPSTREAM", None), ("LIVE_OLLAMA", "LIVE_OLLAMA_MODEL")])
def test_a_photo_for_a_blind_model_gets_the_clip_line(server, model):
    with proxy(need(server)) as drawthru:
        answer = drawthru.say([photo("What colour is this?")], need(model) if model else "any", max_tokens=30)
        assert answer.startswith("> 📎") and "cannot see" in answer


def test_image_draws_with_an_ollama_model_that_has_no_tools():
    with proxy(need("LIVE_OLLAMA"), workflows=small_workflows()) as drawthru:
        link = LINK.search(drawthru.say([user("/image a red fox")], need("LIVE_OLLAMA_MODEL")))[1]
        assert picture(link).size == (64, 64)


def test_a_vision_model_receives_the_picture_that_was_drawn():
    with proxy(need("LIVE_VISION"), workflows=small_workflows()) as drawthru:
        messages = [user("Draw."), assistant(drawthru.say([user("/draw a fox")])), user("Describe it.")]

        def prompt_tokens(**options):
            create = drawthru.client.chat.completions.create
            return create(
                model="any", messages=messages, max_tokens=8, tool_choice="none", **options
            ).usage.prompt_tokens

        # Structured output is never sent our picture, and an image is at least 64 tokens.
        assert prompt_tokens() >= prompt_tokens(response_format={"type": "json_object"}) + 64
        assert drawthru.metric("retries_total") == 0


def test_a_vision_model_serves_as_the_reviewer():
    settings = "[review]\nenabled = true\nmodel = 'any'\nmax_tries = 2"
    with proxy(need("LIVE_VISION"), settings, small_workflows()) as drawthru:
        link = drawthru.client.images.generate(prompt="a fox", response_format="url").data[0].url
        print(result := drawthru.record(link)["call"]["result"])
        assert "Review: try 1" in result


def test_the_images_api_generates_and_edits():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        images = drawthru.client.images
        drawn = images.generate(model="dall-e-2", prompt="a fox", size="128x64", n=2)
        edited = images.edit(image=("red.png", red_png(), "image/png"), prompt="bluer")
        sizes = [Image.open(io.BytesIO(base64.b64decode(entry.b64_json))).size for entry in drawn.data + edited.data]
        assert sizes == [(128, 64), (128, 64), (64, 64)]
        with pytest.raises(openai.BadRequestError, match="size"):
            images.generate(prompt="a fox", size="big")


def test_give_it_a_hat_uploads_that_frog():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        frog = drawthru.say([user("/draw a green frog")])
        hat = drawthru.say([user("Draw a frog."), assistant(frog), user("Edit it: give it a hat.")], max_tokens=200)
        assert drawthru.record(LINK.search(hat)[1])["call"]["name"] == "edit_picture"
        [job] = json.loads(fetch(f"{need('LIVE_COMFYUI')}/history?max_items=1")).values()
        name = job["prompt"][2]["source"]["inputs"]["image"].removesuffix(" [temp]")
        assert fetch(f"{need('LIVE_COMFYUI')}/view?type=temp&filename={name}") == fetch(LINK.search(frog)[1])


def test_a_key_that_the_upstream_refuses_cannot_draw():
    with proxy(need("LIVE_KEYED"), workflows=small_workflows()) as drawthru:
        with pytest.raises(openai.AuthenticationError):
            drawthru.say([user("/draw a fox")])
        with pytest.raises(openai.AuthenticationError):
            drawthru.client.images.generate(prompt="a fox")
        drawthru.client.api_key = need("LIVE_KEYED_KEY")
        picture(LINK.search(drawthru.say([user("/draw a fox")]))[1])


def test_a_trailing_assistant_message_is_continued_with_the_tool_on_offer():
    with proxy(need("LIVE_UPSTREAM"), workflows=small_workflows()) as drawthru:
        create = drawthru.client.chat.completions.create
        chat = {"model": "any", "messages": [user("Hello."), assistant("Well,")], "max_tokens": 5}
        offered, plain = create(**chat), create(**chat, tool_choice="none")
        assert offered.usage.prompt_tokens > plain.usage.prompt_tokens + 100
        picture(LINK.search(drawthru.say([user("/draw a fox"), assistant("Well,")]))[1])
