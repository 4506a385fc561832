"""`tensorferry demo`"""

import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorferry import arguments
from tensorferry.cli.gpus import check_gpu
from tensorferry.cli.options import JsonFlag
from tensorferry.cli.output import print_json, printable, progress
from tensorferry.cli.worker import Worker
from tensorferry.errors import Corrupt, Unavailable
from tensorferry.transfer.transports import TRANSPORTS, check_demand

_SIDE = "tensorferry.cli.demo_side:Side"


def demo(
    model: Annotated[
        str, typer.Option(help="A Hugging Face model's name, or its folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str | None, typer.Option(help="Used as it is, with no template.")] = None,
    prompt_file: Annotated[str | None, typer.Option(help="A UTF-8 file with the prompt.")] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 32,
    transport: Annotated[
        str | None, typer.Option(help=f"Demand one of: {', '.join(TRANSPORTS)}.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, or a GPU such as cuda or cuda:1.")] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Prefill a prompt in one process and decode it in another, then check against one process."""
    text = _read_prompt(prompt, prompt_file)
    if not text:
        raise ValueError("The prompt is empty.")
    check_demand(transport)
    model, device = arguments.path("--model", model), check_gpu(device) or "cpu"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Unavailable("The demo needs the `demo` extra: pip install torch transformers")
    result = _run(model, text, new_tokens, transport, device)
    if as_json:
        print_json(result)
    else:
        _show(text, result)
    if not result["matches"]:
        raise Corrupt("The tokens differ from those of a one-process run.")


def _read_prompt(prompt: str | None, file: str | None) -> str:
    if file is None:
        return _ferry_log() if prompt is None else prompt
    if prompt is not None:
        raise ValueError("Give --prompt or --prompt-file, not both.")
    path = Path(arguments.path("--prompt-file", file))
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read --prompt-file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _ferry_log() -> str:
    """About 1,000 tokens, whose ending can only be continued from its beginning."""
    opening = (
        "The ferry's cat is called Admiral Biscuit, and he sleeps in the wheelhouse on a coil of "
        "blue rope."
    )
    cargo = ["apples", "timber", "wool", "letters", "bicycles", "cheese", "slate"]
    weather = ["thick fog", "light rain", "bright sun", "a cold wind", "calm water"]
    days = [
        f"On day {day}, the ferry carried {cargo[day % 7]} and {day * 17 % 40 + 9} passengers "
        f"to the island in {weather[day % 5]}."
        for day in range(1, 43)
    ]
    return "\n".join([opening, *days, "As we said at the start, the ferry's cat is called"])


def _run(
    model: str, prompt: str, new_tokens: int, transport: str | None, device: str
) -> dict[str, Any]:
    progress(f"Loading {model} in a prefill process and a decode process...")
    settings = model, prompt, new_tokens, transport, device
    with Worker(_SIDE, *settings) as prefill, Worker(_SIDE, *settings) as decode:
        prefill.result(None)
        decode.result(None)
        tokens = prefill.call("connect", decode.call("address"))
        progress(f"Prefilling {tokens:,} tokens, and sending each layer as it is computed...")
        decode.start("receive")
        prefill.start("prefill")
        first_token, last_write = prefill.result(None)
        ready, report = decode.result(None)
        progress("Decoding from the received cache...")
        decode.start("decode", first_token)
        generated, text = decode.result(None)
        progress("Checking against a run in one process...")
        decode.start("recompute")
        reference, recompute_seconds = decode.result(None)
    return {
        "text": text,
        "transport": report.transport,
        "skipped": report.skipped,
        "nbytes": report.nbytes,
        "prompt_tokens": tokens,
        "new_tokens": len(generated),
        "handoff_seconds": ready - last_write,
        "recompute_seconds": recompute_seconds,
        "matches": generated == reference,
    }


def _show(prompt: str, result: dict[str, Any]) -> None:
    handoff, recompute = result["handoff_seconds"] * 1e3, result["recompute_seconds"] * 1e3
    rows = [
        ("prompt", ("..." if len(prompt) > 50 else "") + printable(prompt[-50:])),
        ("text", printable(result["text"], lines=True).replace("\n", "\n" + " " * 11)),
        ("transport", result["transport"]),
        *(("", f"not {name}: {why}") for name, why in result["skipped"].items()),
        ("moved", f"{result['nbytes']:,} bytes for {result['prompt_tokens']:,} tokens"),
        ("hand-off", f"{handoff:,.1f} ms, from the last layer's keys to a cache ready to decode"),
        ("recompute", f"{recompute:,.1f} ms"),
        ("check", "the same tokens as one process" if result["matches"] else "FAILED"),
    ]
    print("", *(f"{label:<11}{value}" for label, value in rows), sep="\n")
