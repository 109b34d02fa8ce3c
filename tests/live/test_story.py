"""Presets, LoRAs and masks on a real ComfyUI. LIVE_COMFYUI_LORAS is its models/loras folder, which gets two files."""

import base64
import io
import json
import random
import struct
from pathlib import Path

import pytest
from harness import LINK, NOWHERE, assistant, builtin, fetch, need, picture, proxy, small_workflows, until, user
from PIL import Image, ImageChops

SMALL = "--size 64x64 --steps 2"


def write_lora(path, metadata):
    """Random weights for the first attention layer of an SD 1.5 model, as a safetensors file."""
    layer = "lora_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_v"
    size = 320 * 4 * 4
    header = {
        "__metadata__": metadata,
        f"{layer}.lora_down.weight": {"dtype": "F32", "shape": [4, 320], "data_offsets": [0, size]},
        f"{layer}.lora_up.weight": {"dtype": "F32", "shape": [320, 4], "data_offsets": [size, 2 * size]},
    }
    text = json.dumps(header).encode()
    weights = struct.pack(f"<{size // 2}f", *(random.gauss(0, 0.5) for _ in range(size // 2)))
    path.write_bytes(struct.pack("<Q", len(text)) + text + weights)


@pytest.fixture(scope="module", autouse=True)
def loras():
    files = {"Mira_v2": "stable-diffusion-v1/lora", "ink": "flux-1-dev/lora"}
    paths = [Path(need("LIVE_COMFYUI_LORAS")) / f"{name}.safetensors" for name in files]
    for path, architecture in zip(paths, files.values(), strict=True):
        write_lora(path, {"modelspec.architecture": architecture})
    yield
    for path in paths:
        path.unlink()


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def last_graph():
    (job,) = json.loads(fetch(f"{need('LIVE_COMFYUI')}/history?max_items=1")).values()
    return job["prompt"][2]


def uploaded(node):
    name = node["inputs"]["image"].removesuffix(" [temp]")
    return picture(f"{need('LIVE_COMFYUI')}/view?type=temp&filename={name}")


def with_references():
    """The checkpoint graph with two slots for references. SD 1.5 ignores them, but ComfyUI loads and encodes them."""
    graph = builtin("checkpoint")
    for slot in ("image2", "image3"):
        conditioning = graph["sample"]["inputs"]["positive"]
        encode = {"pixels": [slot, 0], "vae": ["checkpoint", 2]}
        graph[slot] = {"class_type": "LoadImage", "inputs": {"image": f"{{{{{slot}}}}}"}}
        graph[f"{slot}_latent"] = {"class_type": "VAEEncode", "inputs": encode}
        reference = {"conditioning": conditioning, "latent": [f"{slot}_latent", 0]}
        graph[f"{slot}_reference"] = {"class_type": "ReferenceLatent", "inputs": reference}
        graph["sample"]["inputs"]["positive"] = [f"{slot}_reference", 0]
    return graph


def test_ten_pictures_of_two_characters_in_one_style():
    cast = {"Mira": ("m1ra, red hair", (255, 0, 0)), "Tom": ("grey beard", (0, 0, 255))}
    with proxy(NOWHERE, workflows={"story": (with_references(), small_workflows()["small"][1])}) as drawthru:
        presets = drawthru.folder / "presets"
        presets.mkdir()
        for name, (looks, colour) in cast.items():
            (presets / f"{name}.png").write_bytes(png(Image.new("RGB", (64, 64), colour)))
            lora = "loras = { mira_v2 = 0.9 }" if name == "Mira" else ""
            preset = f"kind = 'character'\nprompt = '{looks}'\npicture = '{name}.png'\n{lora}"
            (presets / f"{name}.toml").write_text(preset)
        (presets / "wash.toml").write_text("kind = 'style'\nprompt = 'ink wash'\nnegative = 'photo'")
        until(lambda: "ink wash" in drawthru.say([user("/draw --help")]), 10)

        history = []
        for scene, names in enumerate([["Mira"], ["Tom", "Mira"], [], ["Tom"], ["Mira", "Tom"]] * 2):
            style = " --style wash" if scene == 0 else ""
            history.append(user(f"/draw scene {scene} with {' and '.join(names) or 'the sea'}{style}"))
            history.append(assistant(drawthru.say(history)))
            assert LINK.search(history[-1]["content"]), history[-1]
            graph = last_graph()
            text = graph["positive"]["inputs"]["text"]
            assert text.endswith("ink wash") and graph["negative"]["inputs"]["text"] == "photo"
            assert {name for name, (looks, _) in cast.items() if looks in text} == set(names)
            loaded = [node["inputs"] for node in graph.values() if node["class_type"] == "LoraLoader"]
            expected = [("Mira_v2.safetensors", 0.9)] if "Mira" in names else []
            assert [(lora["lora_name"], lora["strength_model"]) for lora in loaded] == expected
            references = [uploaded(graph[slot]).getpixel((0, 0)) for slot in ("image2", "image3") if slot in graph]
            assert references == [cast[name][1] for name in names]


def test_a_lora_changes_the_pixels_and_one_for_another_model_is_told_of():
    with proxy(NOWHERE) as drawthru:
        answers = [drawthru.say([user(f"/draw a fox {SMALL} --seed 1 {more}")]) for more in ("", "", "--lora mira_v2")]
        plain, again, changed = (picture(LINK.search(answer)[1]) for answer in answers)
        assert not ImageChops.difference(plain, again).getbbox()
        assert ImageChops.difference(plain, changed).getbbox()
        assert "was made for" not in answers[2]
        assert "was made for Flux.1" in drawthru.say([user(f"/draw a fox <lora:ink> {SMALL}")])


def test_a_masked_edit_leaves_the_rest_exactly_as_it_was():
    size, hole = (100, 70), (20, 10, 60, 50)
    source = Image.frombytes("RGB", size, random.randbytes(size[0] * size[1] * 3))
    mask = Image.new("RGBA", size, "black")
    mask.paste((0, 0, 0, 0), hole)
    with proxy(NOWHERE, "draw.max_side = 64\ndraw.max_steps = 2") as drawthru:
        files = {"image": [("a.png", png(source))], "mask": ("mask.png", png(mask))}
        reply = drawthru.client.images.edit(prompt="a hat", **files)
    result = Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))
    assert ImageChops.difference(source, result).getbbox() == hole


def test_a_black_logo_on_a_transparent_ground_reaches_the_graph_on_white():
    copy = {
        "1": {"class_type": "LoadImage", "inputs": {"image": "{{image}}"}},
        "2": {"class_type": "PreviewImage", "inputs": {"images": ["1", 0]}},
    }
    logo = Image.new("RGBA", (64, 64))
    logo.paste((0, 0, 0, 255), (16, 16, 48, 48))
    with proxy(NOWHERE, workflows={"copy": (copy, "")}) as drawthru:
        reply = drawthru.client.images.edit(prompt="", model="copy", image=("logo.png", png(logo)))
    result = Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))
    assert [result.getpixel(place)[:3] for place in ((0, 0), (32, 32))] == [(255, 255, 255), (0, 0, 0)]
