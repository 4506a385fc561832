"""`python -m tests.fuzz HARNESS [libFuzzer's options] [a file to replay]`"""

import gc
import importlib
import os
import pathlib
import sys
import types

import atheris

from tests.fuzz import HARNESSES, mutation
from tests.support import ROOT


def is_ours(code):
    return code.co_filename.startswith(str(ROOT / "src"))


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in HARNESSES:
        sys.exit(f"Name a harness: {', '.join(HARNESSES)}.")
    _, name, *options = sys.argv
    os.environ["TENSORFERRY_TOKEN"] = "the fuzzer's token"
    harness = importlib.import_module(f"tests.fuzz.{name}")
    # An editable install's own import hook comes before that of `atheris.instrument_imports`.
    for each in gc.get_objects():
        if type(each) is types.FunctionType and is_ours(each.__code__):
            atheris.instrument_func(each)
    corpus = pathlib.Path(ROOT, "build", "fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(harness.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [name, "-max_len=4096", "-timeout=20", f"-artifact_prefix={corpus}-", *options]
    if all(option.startswith("-") for option in options):
        arguments.append(str(corpus))

    def mutate(data, limit, seed):
        changed = mutation.mutate(data, seed, getattr(harness, "FORMAT", mutation.MSGPACK))
        return atheris.Mutate(data, limit) if changed is None else changed[:limit]

    atheris.Setup(arguments, harness.check, custom_mutator=mutate)
    atheris.Fuzz()


main()
