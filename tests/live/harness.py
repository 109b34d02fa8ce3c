"""Starts the real binary for the live tests. The servers' addresses come from the environment."""

import base64
import contextlib
import io
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import openai
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("LIVE_BINARY", ROOT / "target/release/drawthru")
NOWHERE = "http://127.0.0.1:9"
LINK = re.compile(r"\[Open picture\]\((\S+)\)")


def need(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def fetch(url, body=None, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=120) as response:
        return response.read()


def picture(url):
    image = Image.open(io.BytesIO(fetch(url)))
    image.load()
    return image


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def builtin(name):
    return json.loads((ROOT / f"workflows/{name}.json").read_text())


def small_workflows():
    """The built-in checkpoint graphs, at a size that a CPU draws in seconds."""
    defaults = "size_step = 8\n[defaults]\nwidth = 64\nheight = 64\nsteps = 2\ndenoise = 0.6\n"
    return {"small": (builtin("checkpoint"), defaults), "small-edit": (builtin("checkpoint-edit"), defaults)}


class Proxy:
    def __init__(self, process, folder, url, comfyui):
        self.process = process
        self.folder = folder
        self.url = url
        self.comfyui = comfyui
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=900, max_retries=0)

    def say(self, messages, model="any", **options):
        """The text of a streamed answer, read by the official client's strict helper."""
        with self.client.chat.completions.stream(model=model, messages=messages, temperature=0, **options) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0].message.content or ""

    def workflows(self):
        status = json.loads(fetch(f"{self.url}/drawthru/status"))
        return {workflow["name"]: workflow for workflow in status["workflows"]}

    def import_(self, source, name):
        flags = ["--yes", "--comfyui", self.comfyui, "--config", self.folder / "drawthru.toml"]
        subprocess.run([BINARY, "import", source, *flags], check=True)
        until(lambda: name in self.workflows(), 10)

    def try_out(self, workflow, pictures=1):
        message = photo(f'/draw a fox --size 64x64 --steps 2 --workflow "{workflow}"')
        message["content"] += message["content"][1:] * (pictures - 1)
        return self.say([message])

    def record(self, link):
        return json.loads((self.folder / "pictures" / Path(link).with_suffix(".json").name).read_text())

    def metric(self, name):
        """Without labels in the name, the sum over all labels."""
        lines = fetch(f"{self.url}/drawthru/metrics").decode().splitlines()
        starts = (f"drawthru_{name} ", f"drawthru_{name}{{")
        return sum(float(line.split()[1]) for line in lines if line.startswith(starts))


@contextlib.contextmanager
def proxy(upstream, settings="", workflows=None, comfyui=None, pictures="pictures"):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "workflows").mkdir()
        for workflow, (graph, sidecar) in (workflows or {}).items():
            (folder / f"workflows/{workflow}.json").write_text(json.dumps(graph))
            (folder / f"workflows/{workflow}.toml").write_text(sidecar)
        config, log = folder / "drawthru.toml", folder / "log"
        config.write_text(f"pictures.dir = '{pictures}'\n{settings}")
        flags = ["--config", config, "--listen", "127.0.0.1:0", "--upstream", upstream]
        comfyui = comfyui or need("LIVE_COMFYUI")
        flags += ["--comfyui", comfyui]
        with log.open("w") as output, subprocess.Popen([BINARY, *flags], stderr=output) as process:
            try:
                url = until(lambda: re.search(r"frontend is (\S+)/v1", log.read_text()), 10)[1]
                yield Proxy(process, folder, url, comfyui)
            finally:
                process.terminate()
                process.wait()
                print(log.read_text())


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def red_png():
    file = io.BytesIO()
    Image.new("RGB", (96, 96), "red").save(file, "PNG")
    return file.getvalue()


def photo(text):
    url = f"data:image/png;base64,{base64.b64encode(red_png()).decode()}"
    return user([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}])
