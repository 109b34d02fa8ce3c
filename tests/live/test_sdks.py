"""Official clients draw, follow up and edit through the Responses API and Ollama's API."""

import json
import os
import subprocess
from pathlib import Path

import ollama
import openai
import pytest
from harness import LINK, assistant, need, picture, proxy, red_png, small_workflows, user

DRAW, FOLLOW_UP, EDIT = "Draw a green frog on a lily pad.", "What is 17 times 3?", "Edit the picture: make it blue."
AI_SDK_CHAT = """
import { createOpenAI } from "@ai-sdk/openai";
import * as ai from "ai";

const [baseURL, name, call, ...prompts] = process.argv.slice(1);
const model = createOpenAI({ baseURL, apiKey: "none" })(name);
const onError = ({ error }) => {
  console.error(error);
  process.exit(1);
};

const messages = [];
const texts = [];
for (const content of prompts) {
  messages.push({ role: "user", content });
  const result = await ai[call]({ model, messages, temperature: 0, maxRetries: 0, onError });
  texts.push(await result.text);
  messages.push(...(await result.response).messages);
}
console.log(JSON.stringify(texts));
"""
SERVERS = ["LIVE_UPSTREAM", "LIVE_OLLAMA"]


@pytest.fixture
def model():
    return os.environ.get("LIVE_OLLAMA_TOOL_MODEL", "any")


def running(server):
    return proxy(need(server), "gpu.share = false", small_workflows())


def assert_drew_answered_and_edited(drawthru, texts):
    drawn, answered, edited = (LINK.findall(text) for text in texts)
    assert picture(drawn[0]).width > 0
    assert "51" in texts[1] and not answered
    assert drawthru.record(edited[0])["sources"] == [Path(drawn[0]).name]


@pytest.mark.parametrize("server", SERVERS)
def test_openais_stream_helper_with_previous_response_id(server, model):
    texts, previous = [], openai.omit
    with running(server) as drawthru:
        for words in (DRAW, FOLLOW_UP, EDIT):
            request = {"model": model, "input": words, "previous_response_id": previous, "temperature": 0}
            with drawthru.client.responses.stream(**request) as stream:
                streamed = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
                response = stream.get_final_response()
            assert response.output_text == streamed
            texts.append(streamed)
            previous = response.id
        assert_drew_answered_and_edited(drawthru, texts)


def test_openais_client_with_the_image_generation_tool(model):
    items, texts = [], []
    with running("LIVE_UPSTREAM") as drawthru:
        for words in (DRAW, FOLLOW_UP, EDIT):
            items.append(user(words))
            tools = [{"type": "image_generation"}]
            response = drawthru.client.responses.create(model=model, input=items, tools=tools, temperature=0)
            results = [item.result for item in response.output if item.type == "image_generation_call"]
            assert all(result.startswith("iVBOR") for result in results) and bool(results) == (words != FOLLOW_UP)
            items += response.output
            texts.append(response.output_text)
        assert response.drawthru["pictures"][0]["workflow"] == "small-edit"
        assert_drew_answered_and_edited(drawthru, texts)


@pytest.mark.parametrize(("server", "call"), [("LIVE_UPSTREAM", "streamText"), ("LIVE_OLLAMA", "generateText")])
def test_vercels_ai_sdk(server, call, model):
    """LIVE_AI_SDK is a folder in which `npm install ai @ai-sdk/openai` has been run."""
    with running(server) as drawthru:
        node = ["node", "--input-type=module", "--eval", AI_SDK_CHAT]
        arguments = [f"{drawthru.url}/v1", model, call, DRAW, FOLLOW_UP, EDIT]
        output = subprocess.run(node + arguments, cwd=need("LIVE_AI_SDK"), check=True, stdout=subprocess.PIPE).stdout
        assert_drew_answered_and_edited(drawthru, json.loads(output))


def test_ollamas_client(model):
    messages, texts = [], []
    with running("LIVE_OLLAMA") as drawthru:
        client = ollama.Client(drawthru.url)
        assert any(listed.model.startswith(model) for listed in client.list().models)
        for words, stream in ((DRAW, True), (FOLLOW_UP, True), (EDIT, False)):
            messages.append(user(words))
            answer = client.chat(model, messages, stream=stream, options={"temperature": 0})
            texts.append("".join(part.message.content for part in (answer if stream else [answer])))
            messages.append(assistant(texts[-1]))
        assert_drew_answered_and_edited(drawthru, texts)

        photo = user("/draw a red ball") | {"images": [red_png()]}
        link = LINK.search(client.chat(model, [photo]).message.content)[1]
        assert drawthru.record(link)["workflow"] == "small-edit"
