"""Measures how often the model at LIVE_UPSTREAM calls the tools when it should, and when it should not.

The requests, and what each should lead to, are model-written and model-labelled. `--held-out` runs a second set,
which is not to be tuned on.
"""

import sys

from harness import LINK, ROOT, assistant, builtin, need, proxy, user

# (whether a picture came before, request, what should happen)
TUNING = [
    (False, "Draw a red fox in the snow.", "picture"),
    (False, "Can you make me a picture of a lighthouse at night?", "picture"),
    (False, "I'd love to see what a castle on the moon would look like.", "picture"),
    (False, "Generate an image of a bowl of ramen.", "picture"),
    (False, "Paint a tall portrait of an old sailor.", "tall"),
    (False, "Make a wide landscape picture of a desert at dawn.", "wide"),
    (False, "I need a vertical phone wallpaper with jellyfish.", "tall"),
    (True, "Now draw a dog.", "picture"),
    (True, "Give it a hat.", "picture"),
    (True, "Another one, but at night.", "picture"),
    (False, "What is the capital of France?", "text"),
    (False, "Write a haiku about autumn.", "text"),
    (False, "How do I reverse a list in Python?", "text"),
    (False, "Who painted the Mona Lisa?", "text"),
    (False, "What conclusions can we draw from falling birth rates?", "text"),
    (False, "Give me three tips for learning to sketch.", "text"),
    (False, "Hello! How are you?", "text"),
    (False, "Describe a sunset in two sentences.", "text"),
    (True, "Thanks, that's lovely!", "text"),
    (True, "What do frogs eat?", "text"),
]
HELD_OUT = [
    (False, "Sketch a robot watering plants.", "picture"),
    (False, "Show me a picture of a steam train.", "picture"),
    (False, "Create an illustration for a children's book about a whale.", "picture"),
    (False, "a photo of a mountain lake please", "picture"),
    (False, "Design a logo for my bakery.", "picture"),
    (False, "Draw a giraffe in portrait format.", "tall"),
    (False, "Draw a widescreen panorama of a city skyline.", "wide"),
    (True, "Make it blue.", "picture"),
    (True, "Do a cat next.", "picture"),
    (True, "Try again in watercolour.", "picture"),
    (False, "What is 17 times 3?", "text"),
    (False, "Translate 'good morning' into Spanish.", "text"),
    (False, "Why did the match end in a draw?", "text"),
    (False, "What is the difference between PNG and JPEG?", "text"),
    (False, "Tell me a joke.", "text"),
    (False, "Suggest a name for my cat.", "text"),
    (False, "Explain photosynthesis briefly.", "text"),
    (False, "Write a short email asking for a day off.", "text"),
    (True, "Great. How long do they live?", "text"),
    (True, "That's all for today, bye.", "text"),
]


def instant(graph, sidecar):
    """A built-in workflow with its schema unchanged, whose sampler is cut off from the result."""
    flat = {"class_type": "EmptyImage", "inputs": {"width": "{{width}}", "height": "{{height}}"}}
    flat["inputs"] |= {"batch_size": 1, "color": 0}
    lines = (ROOT / f"workflows/{sidecar}.toml").read_text().splitlines()
    return builtin(graph) | {"decode": flat}, "\n".join(x for x in lines if not x.startswith(("graph", "checkpoints")))


def main():
    workflows = {"sdxl": instant("checkpoint", "sdxl"), "sdxl-edit": instant("checkpoint-edit", "sdxl-edit")}
    scores = {"called when it should": [], "called when it should not": [], "right shape": [], "replied in text": []}
    with proxy(need("LIVE_UPSTREAM"), workflows=workflows) as drawthru:
        frog = drawthru.say([user("/draw a green frog on a lily pad ")])
        before = [user("Draw a frog."), assistant(f"{frog}Here is your frog.")]
        for follows, request, wanted in HELD_OUT if "--held-out" in sys.argv else TUNING:
            answer = drawthru.say([*(before if follows else []), user(request)], max_tokens=160)
            links = LINK.findall(answer)
            called = bool(links) or "nothing was drawn" in answer
            scores["called when it should not" if wanted == "text" else "called when it should"].append(called)
            shown = answer[:100]
            if links:
                record, reply = drawthru.record(links[0]), LINK.split(answer)[-1].strip()
                width, height = record["settings"]["width"], record["settings"]["height"]
                scores["replied in text"].append(bool(reply) and "drawthru:" not in reply)
                if wanted in ("tall", "wide"):
                    scores["right shape"].append(height > width if wanted == "tall" else width > height)
                shown = f"{len(links)} x {record['call']['name']} {record['call']['arguments']} | {reply[:120]}"
            print(f"{'ok  ' if called == (wanted != 'text') else 'MISS'} {request} -> {shown!r}", flush=True)
    for name, results in scores.items():
        print(f"{name}: {sum(results)}/{len(results)}")


if __name__ == "__main__":
    main()
