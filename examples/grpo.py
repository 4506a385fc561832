"""Asynchronous GRPO over three processes: one generates, one scores, and one learns.

    python examples/grpo.py --steps 8 --checkpoint run

The rollout worker runs ahead with the newest weights that it has, and answers that fall more than
--staleness versions behind are made again. Kill it at any time, and the same command goes on from
the last checkpoint. Either way, each prompt is trained on once.

SmolLM2 is rewarded for answering in words that lack the letter e. It needs the `demo` extra, and
about 6 GB of memory.
"""

import argparse
import contextlib
import json
import multiprocessing
import multiprocessing.connection
from pathlib import Path

import tensorferry
from tensorferry import Missing, Queue, Sampler, Store, Timeout, WeightSync

TOPICS = ["a cat", "rain", "Paris", "music", "a train", "winter", "soup", "the moon"]
GROUP = 4  # Answers to each prompt.
PROMPTS = 2  # In each step.
IN_GROUPS = Sampler(groups=True)
TRAINER_FILE = "trainer.safetensors"


def load(name):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, {key: weight.detach() for key, weight in model.named_parameters()}


def has(queue, rows, fields=()):
    try:
        queue.get(rows, fields)
    except Missing:
        return False
    return True


def rollout(store, options):
    import torch
    from transformers import AutoTokenizer

    queue, tokenizer = Queue(store, "train"), AutoTokenizer.from_pretrained(options.model)
    sync, (model, weights), version = WeightSync(store, "policy"), load(options.model), None
    for batch in queue.batches("rollout", ["question"], size=GROUP, sampler=IN_GROUPS):
        if has(queue, batch.rows, ["answer"]):  # A checkpoint came just before the acknowledgement.
            continue
        with sync.open(timeout=None) as newest:
            if newest.version != version:
                newest.copy_to(weights)
                version = newest.version
        torch.manual_seed(batch.groups[0])
        columns = generate(model, tokenizer, batch["question"][0], options.new_tokens)
        queue.put(columns, rows=batch.rows, version=version)


def generate(model, tokenizer, question, new_tokens):
    import torch

    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    result = model.generate(
        **prompt,
        do_sample=True,
        top_k=0,
        num_return_sequences=GROUP,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
    )
    answers = result.sequences[:, prompt["input_ids"].shape[1] :]
    log_probs = pick(torch.stack(result.logits, 1), answers)
    is_end = answers == tokenizer.eos_token_id
    lengths = (is_end.cumsum(1) - is_end.long() == 0).sum(1).tolist()
    return {
        "prompt": prompt["input_ids"].expand(GROUP, -1),
        "answer": [row[:n] for row, n in zip(answers, lengths, strict=True)],
        "log_probs": [row[:n] for row, n in zip(log_probs, lengths, strict=True)],
        "text": tokenizer.batch_decode(answers, skip_special_tokens=True),
    }


def reward(store, _):
    queue = Queue(store, "train")
    for batch in queue.batches("reward", ["text"], size=GROUP):
        answers = [text.lower().split() for text in batch["text"]]
        scores = [sum("e" not in word for word in words) / max(1, len(words)) for words in answers]
        queue.put({"reward": scores}, rows=batch.rows)


def update(store, options):
    import torch

    queue, sync = Queue(store, "train"), WeightSync(store, "policy")
    model, weights = load(options.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    # The weights' version is the number of steps so far. `waiting` has each open prompt's rows.
    version, waiting = load_checkpoint(options.checkpoint, weights, optimizer)
    sync.publish(version, weights)
    while version < options.steps:
        queue.drop_older(version - options.staleness)
        with next_batch(queue, version, waiting, options) as batch:
            report = learn(model, optimizer, batch)
        prompts, age = batch.groups[::GROUP], version - min(batch.versions)
        waiting = {number: rows for number, rows in waiting.items() if number not in prompts}
        sync.publish(version := version + 1, weights)
        print(f"step {version}: prompts {prompts}, age {age}, {report}", flush=True)
        if options.checkpoint and version % options.save_every == 0:
            save_checkpoint(options.checkpoint, queue, version, waiting, weights, optimizer)
    queue.finish()
    print(f"{queue.stats()['dropped_stale']} stale answers were dropped.")


def next_batch(queue, version, waiting, options):
    """Keeps some steps' prompts in the queue, and asks again for those that have gone stale."""
    asked, wanted = version * PROMPTS + len(waiting), min(version + options.ahead, options.steps)
    fields = ["prompt", "answer", "log_probs", "reward", "text"]
    waiting |= dict.fromkeys(range(asked, wanted * PROMPTS))
    while True:
        for number, rows in waiting.items():
            if not (rows and has(queue, rows)):
                questions = [f"Describe {TOPICS[number % len(TOPICS)]}."] * GROUP
                waiting[number] = queue.put({"question": questions}, groups=[number] * GROUP)
        with contextlib.suppress(Timeout):
            return queue.take("update", fields, size=PROMPTS * GROUP, sampler=IN_GROUPS, timeout=1)


def learn(model, optimizer, batch):
    import torch

    rewards = torch.tensor(batch["reward"]).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    sampled, lengths = batch.pad("log_probs")
    is_token = torch.arange(sampled.shape[1]) < lengths[:, None]
    drift = (score(model, batch) - sampled) * is_token  # Nil for answers of the present weights.
    ratio, advantages = drift.exp(), advantages.view(-1, 1)
    loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)[is_token].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        moved = (score(model, batch) - sampled) * is_token
    return (
        f"reward {rewards.mean():.2f}, drift {drift.abs().max():.4f}, "
        f"moved {moved.abs().max():.4f}, best {batch['text'][rewards.argmax()]!r}"
    )


def score(model, batch):
    """The log-probability of each token of the answers."""
    import torch

    (prompts, lengths), (answers, _) = batch.pad("prompt", left=True), batch.pad("answer")
    tokens = torch.cat([prompts, answers[:, :-1]], 1)
    mask = torch.arange(tokens.shape[1]) >= prompts.shape[1] - lengths[:, None]
    return pick(model(tokens, attention_mask=mask, logits_to_keep=answers.shape[1]).logits, answers)


def pick(logits, tokens):
    return logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def save_checkpoint(folder, queue, version, waiting, weights, optimizer):
    """The trainer's file is replaced last and names the queue's, so a kill leaves a pair."""
    queue.save(queue_file := folder / f"{version}.queue")
    moments = {
        f"adam/{number}/{name}": tensor
        for number, state in optimizer.state_dict()["state"].items()
        for name, tensor in state.items()
    }
    progress = {"progress": json.dumps([version, list(waiting.items())]), "queue": queue_file.name}
    tensorferry.save(weights | moments, folder / TRAINER_FILE, metadata=progress)
    for earlier in set(folder.glob("*.queue")) - {queue_file}:
        earlier.unlink()


def load_checkpoint(folder, weights, optimizer):
    if not (folder and (folder / TRAINER_FILE).exists()):
        return 0, {}
    state = optimizer.state_dict()
    with tensorferry.load(folder / TRAINER_FILE, framework="torch") as saved:
        saved.copy_to(weights)
        for key in saved.keys() - weights.keys():
            _, number, name = key.split("/")
            state["state"].setdefault(int(number), {})[name] = saved[key].clone()
        version, waiting = json.loads(saved.metadata["progress"])
    optimizer.load_state_dict(state)
    return version, dict(waiting)


def open_queue(store, folder):
    if folder and (folder / TRAINER_FILE).exists():
        with tensorferry.load(folder / TRAINER_FILE) as saved:
            return Queue.restore(store, "train", folder / saved.metadata["queue"])
    return Queue(store, "train", tasks=["rollout", "reward", "update"], group_size=GROUP)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--steps", type=int, default=8)
    add("--new-tokens", type=int, default=16)
    add("--staleness", type=int, default=1, help="how many versions an answer may be behind")
    add("--ahead", type=int, default=2, help="how many steps' prompts are in the queue")
    add("--checkpoint", type=Path, help="a folder to save to, and to go on from")
    add("--save-every", type=int, default=2, help="steps between checkpoints")
    options = parser.parse_args()
    if options.staleness < 0 or min(options.ahead, options.save_every) < 1:
        parser.error("--staleness must be at least 0, and --ahead and --save-every at least 1")
    if options.checkpoint:
        options.checkpoint.mkdir(parents=True, exist_ok=True)
    with Store() as store, open_queue(store, options.checkpoint):
        spawn = multiprocessing.get_context("spawn")
        running = {}
        for job in (rollout, reward, update):
            process = spawn.Process(
                target=job, name=job.__name__, args=(store, options), daemon=True
            )
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(multiprocessing.connection.wait(running)[0])
            process.join()
            if process.exitcode:
                raise SystemExit(f"The {process.name} process failed.")


if __name__ == "__main__":
    main()
