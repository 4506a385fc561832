import json

import pytest

from tensorferry.cli import demo
from tensorferry.errors import Corrupt
from tests.support import run_cli


@pytest.mark.slow
def test_the_default_demo_recalls_the_start_of_its_long_prompt(smollm):
    done = run_cli("demo", "--model", smollm, "--new-tokens", 6)
    assert done.returncode == 0, done.stderr
    assert "Admiral Biscuit" in done.stdout
    for word in ("shm", "46,264,320 bytes", "hand-off", "recompute", "same tokens"):
        assert word in done.stdout
    assert "Prefilling 1,004 tokens" in done.stderr


def test_a_prompt_file_gives_what_generate_gives(distilgpt2, tmp_path):
    import transformers

    prompt = "Le café est prêt.\r\nThe capital of France is"
    (tmp_path / "my prompt.txt").write_bytes(prompt.encode("utf-8-sig"))
    arguments = "--prompt-file", "my prompt.txt", "--new-tokens", 12, "--transport", "tcp", "--json"
    done = run_cli("demo", "--model", distilgpt2, *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2, dtype="float32")
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    text = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    result = json.loads(done.stdout)
    assert (result["text"], result["transport"]) == (text, "tcp")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_next", "nemotron_h"])
def test_models_with_windows_or_states_give_the_same_tokens(distilgpt2, tmp_path, family):
    import transformers

    from tests.integrations.test_transformers_groups import build

    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    tokenizer.save_pretrained(tmp_path)
    build(family, len(tokenizer)).save_pretrained(tmp_path)
    done = run_cli("demo", "--model", tmp_path, "--prompt", "The ferry leaves. " * 9, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["new_tokens"] == 32


def test_differing_tokens_fail_the_demo(monkeypatch):
    monkeypatch.setattr(demo, "_run", lambda *_: {"matches": False})
    with pytest.raises(Corrupt, match="differ"):
        demo.demo(as_json=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt", "a", "--prompt-file", "latin.txt"], "not both"),
        (["--prompt-file", "latin.txt"], "latin.txt is not UTF-8"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--transport", "pigeon"], "Unknown transport 'pigeon'"),
        (["--device", "tpu"], "--device must be"),
        (["--new-tokens", "0"], "new-tokens"),
        (["--prompt", ""], "empty"),
        (["--new-tokens", "1000"], "context of 1,024"),
        (["--model", "."], "Cannot load the model '.'"),
    ],
)
def test_bad_input_is_one_clear_error(distilgpt2, tmp_path, arguments, cause):
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    done = run_cli("demo", "--model", distilgpt2, *arguments, cwd=tmp_path)
    assert done.returncode != 0
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
