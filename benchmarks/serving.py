"""What the connector costs and gains on a real vLLM server. Run it with `make bench-serving`."""

import argparse
import contextlib
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from tests.engines.servers import connector, vllm
from tests.support import eventually

BIN = Path(sys.executable).parent
PLAIN, CONNECTED, STOPPED = "no connector", "connector", "connector, node stopped"
PROMPT_TOKENS, REPLY_TOKENS = 512, 32
CHATS, TURNS, TURN_TOKENS = 6, 4, 256


@contextlib.contextmanager
def node():
    command = [BIN / "tensorferry", "serve", "--listen", "127.0.0.1:0", "--capacity", "3GiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def two_layers_of(model, folder):
    """Its steps are about a tenth as long, so more of the connector's own work shows."""
    config = transformers.AutoConfig.from_pretrained(model, num_hidden_layers=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def tokens_per_second(server, model, prompts, seed):
    with tempfile.NamedTemporaryFile(suffix=".json") as results:
        options = (
            f"--served-model-name m --dataset-name random --seed {seed} --num-prompts {prompts} "
            f"--random-input-len {PROMPT_TOKENS} --random-output-len {REPLY_TOKENS} --ignore-eos "
            "--max-concurrency 8 --temperature 0 --save-result"
        )
        command = [BIN / "vllm", "bench", "serve", "--base-url", server.url, "--model", model]
        command += [*options.split(), "--result-filename", results.name]
        subprocess.run(command, check=True, capture_output=True, timeout=900)
        found = json.loads(Path(results.name).read_text())
    if found["completed"] != prompts:
        raise RuntimeError(f"{prompts - found['completed']} requests failed.")
    return found["total_token_throughput"]


def throughput(label, model, prompts, rounds):
    """No prompt repeats. The stopped node runs between rounds, so each round meets a new stall."""
    with contextlib.ExitStack() as stack:
        (_, address), (stalled, stalled_address) = (stack.enter_context(node()) for _ in range(2))
        options = {PLAIN: [], CONNECTED: connector(store=address)}
        options[STOPPED] = connector(store=stalled_address)
        servers = {name: stack.enter_context(vllm(model, *each)) for name, each in options.items()}
        for server in servers.values():
            server.ready().text([1] * PROMPT_TOKENS)
        rates = {name: [] for name in servers}
        for seed in range(rounds):
            for name in random.Random(seed).sample(list(servers), len(servers)):
                stalled.send_signal(signal.SIGSTOP if name == STOPPED else signal.SIGCONT)
                rates[name].append(tokens_per_second(servers[name], model, prompts, seed))
                eventually(servers[name].is_idle, 120)
        saves = {name: servers[name].counter for name in (CONNECTED, STOPPED)}
        print(f"{label}, {PLAIN}: {statistics.median(rates[PLAIN]):,.0f} tokens/s")
        for name, counter in saves.items():
            ratios = sorted(
                ours / plain for ours, plain in zip(rates[name], rates[PLAIN], strict=True)
            )
            counts = {n: int(counter(n)) for n in ("saved_tokens", "failed_saves", "dropped_saves")}
            spread = f"{ratios[0]:.1%} to {ratios[-1]:.1%}"
            print(
                f"{label}, {name}: {statistics.median(ratios):.1%} ({spread}), {counts}", flush=True
            )


def reply_to(server, tokens):
    """The seconds until the first token, and all the tokens."""
    body = {"model": "m", "prompt": tokens, "max_tokens": REPLY_TOKENS, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    data, headers = json.dumps(body).encode(), dict(server.HEADERS)
    started, seconds, reply = time.perf_counter(), None, []
    request = urllib.request.Request(f"{server.url}/v1/completions", data, headers)
    with urllib.request.urlopen(request, timeout=300) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                seconds = seconds or time.perf_counter() - started
                reply += json.loads(line[6:])["choices"][0]["token_ids"]
    return seconds, reply


def chat(model):
    """The chats take turns, and the engine's own cache has room for about two of them."""
    with node() as (_, address), contextlib.ExitStack() as stack:
        options = {PLAIN: [], CONNECTED: connector(store=address)}
        small = "--num-gpu-blocks-override", "66"
        servers = {
            n: stack.enter_context(vllm(model, *small, *each)) for n, each in options.items()
        }
        for server in servers.values():
            server.ready()
        words, chats = random.Random(0), [[] for _ in range(CHATS)]
        waits = {name: [] for name in servers}
        for turn in range(TURNS):
            for tokens in chats:
                tokens += words.choices(range(100, 40_000), k=TURN_TOKENS)
                for name, server in servers.items():
                    seconds, reply = reply_to(server, tokens)
                    waits[name] += [seconds] * (turn > 0)
                tokens += reply
        for name, seconds in waits.items():
            print(f"First token of a later turn, {name}: {statistics.median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    patterns = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    with tempfile.TemporaryDirectory() as folder:
        throughput("Two layers", two_layers_of(model, folder), 48, rounds)
    throughput("SmolLM2-135M", model, 8, rounds)
    chat(model)


if __name__ == "__main__":
    main()
