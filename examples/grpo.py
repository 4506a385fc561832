"""GRPO over three processes: one generates, one scores, and one learns and sends the weights back.

    python examples/grpo.py --steps 8

SmolLM2 is rewarded for answering in words that lack the letter e. It needs the `demo` extra, and
about 6 GB of memory.
"""

import argparse
import multiprocessing
import multiprocessing.connection

from tensorferry import Queue, Sampler, Store

TOPICS = ["a cat", "rain", "Paris", "music", "a train", "winter", "soup", "the moon"]
GROUP = 4  # Answers to each prompt.
PROMPTS = 2  # In each step.


def load(name):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, {key: weight.detach() for key, weight in model.named_parameters()}


def rollout(store, options):
    import torch
    from transformers import AutoTokenizer

    queue, tokenizer = Queue(store, "train"), AutoTokenizer.from_pretrained(options.model)
    model, weights = load(options.model)
    for step in range(options.steps):
        if step:
            store.get(f"weights/{step}", out=weights, timeout=None)
            store.delete(f"weights/{step}")
        for number in range(step * PROMPTS, (step + 1) * PROMPTS):
            chat = [{"role": "user", "content": f"Describe {TOPICS[number % len(TOPICS)]}."}]
            prompt = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            result = model.generate(
                **prompt,
                do_sample=True,
                top_k=0,
                num_return_sequences=GROUP,
                max_new_tokens=options.new_tokens,
                return_dict_in_generate=True,
                output_logits=True,
            )
            answers = result.sequences[:, prompt["input_ids"].shape[1] :]
            log_probs = pick(torch.stack(result.logits, 1), answers)
            is_end = answers == tokenizer.eos_token_id
            lengths = (is_end.cumsum(1) - is_end.long() == 0).sum(1).tolist()
            columns = {
                "prompt": prompt["input_ids"].expand(GROUP, -1),
                "answer": [row[:n] for row, n in zip(answers, lengths, strict=True)],
                "log_probs": [row[:n] for row, n in zip(log_probs, lengths, strict=True)],
                "text": tokenizer.batch_decode(answers, skip_special_tokens=True),
            }
            queue.put(columns, groups=[number] * GROUP)
    queue.finish()


def reward(store, _):
    queue = Queue(store, "train")
    for batch in queue.batches("reward", ["text"], size=GROUP):
        answers = [text.lower().split() for text in batch["text"]]
        scores = [sum("e" not in word for word in words) / max(1, len(words)) for words in answers]
        queue.put({"reward": scores}, rows=batch.rows)


def update(store, options):
    import torch

    queue, (model, weights) = Queue(store, "train"), load(options.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)
    fields = ["prompt", "answer", "log_probs", "reward", "text"]
    batches = queue.batches("update", fields, size=PROMPTS * GROUP, sampler=Sampler(groups=True))
    for step, batch in enumerate(batches, 1):
        rewards = torch.tensor(batch["reward"]).view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        sampled, lengths = batch.pad("log_probs")
        is_token = torch.arange(sampled.shape[1]) < lengths[:, None]
        drift = (score(model, batch) - sampled) * is_token  # Nil, if the weights came back.
        loss = -(drift.exp() * advantages.view(-1, 1))[is_token].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step < options.steps:
            store.set(f"weights/{step}", weights)
        with torch.no_grad():
            moved = (score(model, batch) - sampled) * is_token
        print(
            f"step {step}: reward {rewards.mean():.2f}, drift {drift.abs().max():.4f}, "
            f"moved {moved.abs().max():.4f}, best {batch['text'][rewards.argmax()]!r}",
            flush=True,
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()
    with Store() as store:
        Queue(store, "train", tasks=["reward", "update"], group_size=GROUP)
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
