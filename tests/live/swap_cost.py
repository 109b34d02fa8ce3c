"""Times a picture and the next message on one GPU, in both orders, against a real server that can unload.

Usage: python tests/live/swap_cost.py URL MODEL, with LIVE_COMFYUI set. It prints rows for docs/performance.md.
"""

import contextlib
import io
import random
import sys
import time

from harness import LINK, assistant, proxy, small_workflows, until, user

# A CPU needs longer for one round than the default allows.
ORDERS = {"Reply first": "gpu.reply_first = '30s'", "Reply after": "gpu.reply_first = '0s'"}
NOTES = " ".join(f"On day {day} the keeper of the lighthouse counted {day * 7 % 23} ships." for day in range(1, 61))


def ask(drawthru, model, messages, max_tokens):
    """The answer's text, the seconds to its picture and to its end, and its usage."""
    # A person does not send a message in the very moment that an answer ends.
    time.sleep(0.2)
    start = time.monotonic()
    text, picture, usage = "", None, None
    options = {"temperature": 0, "max_tokens": max_tokens, "stream_options": {"include_usage": True}}
    for chunk in drawthru.client.chat.completions.create(model=model, messages=messages, stream=True, **options):
        usage = chunk.usage or usage
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        if picture is None and LINK.search(text):
            picture = time.monotonic() - start
    return text, picture, time.monotonic() - start, usage


def cached(usage):
    count = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else "not told"
    return f"{count} of {usage.prompt_tokens}"


def measure(url, model, settings):
    with proxy(url, f"gpu.share = true\n{settings}", {"small": small_workflows()["small"]}) as drawthru:
        # No cache may know this chat from an earlier run.
        system = {"role": "system", "content": f"Log {random.randrange(1000)}. {NOTES}"}
        # ComfyUI reads its checkpoint from disk once.
        drawthru.say([user("/draw a test")])
        ask(drawthru, model, [system, user("Hello.")], 1)
        undrawn = ask(drawthru, model, [system, user("How are you?")], 1)[2]

        chat = [system, user("Draw a red fox.")]
        unloads = drawthru.metric("unloads_total")
        text, picture, end, _ = ask(drawthru, model, chat, 200)
        assert LINK.search(text), text
        unloads = drawthru.metric("unloads_total") - unloads
        assert drawthru.metric("wasted_rounds_total") == 0, "the reply took longer than gpu.reply_first"
        if drawthru.metric("early_rounds_total"):
            until(lambda: drawthru.metric('warm_ups_total{outcome="done"}'), 600)

        *_, following, usage = ask(drawthru, model, [*chat, assistant(text), user("How are you?")], 1)
        return f"{picture:.1f} | {end:.1f} | {unloads:.0f} | {following:.1f} | {undrawn:.1f} | {cached(usage)}"


if __name__ == "__main__":
    print("| Order | Picture s | Answer s | Unloads | Next message s | Before the picture s | Cached tokens |")
    for order, settings in ORDERS.items():
        with contextlib.redirect_stdout(io.StringIO()) as log:
            row = measure(sys.argv[1], sys.argv[2], settings)
        print(f"| {order} | {row} |", flush=True)
        print(log.getvalue(), file=sys.stderr)
