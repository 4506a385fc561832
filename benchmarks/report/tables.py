"""Which measurements each table of the page shows."""

from benchmarks.report.grid import Column, Row, grid

HANDOFF, INTO, COMPARING = "hand-off", "read into out", "put, take and compare"
TRANSPORTS = "shm", "process", "tcp"
SGLANG_TABLES = "same TP", "same TP, fresh pools", "TP 2 to 1", "TP 1 to 4"
MODEL, END_TO_END = "Qwen3-0.6B", "publish and load"
EXPERTS = "experts on one rank", "experts split over all"


def costs(job, workload, tenfold):
    """What using it costs, at the usual size and at ten times that."""
    return [
        Row("Start-up", workload, job, "start"),
        Row("First use", workload, job, "first"),
        Row("CPU time", workload, job, "cpu"),
        Row("CPU time, 10x", tenfold, job, "cpu"),
        Row("Peak memory", workload, job, "memory"),
        Row("Peak memory, 10x", tenfold, job, "memory"),
    ]


def with_p99(label, workload, job):
    return [Row(label, workload, job), Row(f"{label}, p99", workload, job, "p99")]


def kv(results):
    columns = [
        Column("`shm`", "tensorferry, shm"),
        Column("`process`", "tensorferry, process"),
        Column("NIXL", "NIXL"),
        Column("Bare copy", "bare copy"),
        Column("`tcp`", "tensorferry, tcp", "tcp"),
        Column("NIXL TCP", "NIXL, TCP", "tcp"),
        Column("Mooncake TCP", "Mooncake", "tcp"),
        Column("Bare sockets", "bare sockets"),
    ]
    sizes = {f"{n} KiB pieces": f"{n} KiB pieces" for n in (1, 4, 16, 64, 256)}
    speeds = {"KV": "KV", "KV small": "KV small", "KV, 10x": "KV x 10", **sizes}
    speeds["1 MiB pieces"] = "1024 KiB pieces"
    rows = [Row(f"{label}, GB/s", name, HANDOFF, "GB/s") for label, name in speeds.items()]
    rows += with_p99("2 x 4 KiB", "2 x 4 KiB", HANDOFF)
    return grid(results, "", columns, rows + costs(HANDOFF, "KV", "KV x 10"))


def tls(results):
    columns = [Column("`tcp`", "tensorferry, tcp"), Column("With TLS", "tensorferry, TLS")]
    rows = [Row("KV, GB/s", "KV", HANDOFF, "GB/s"), Row("CPU time", "KV", HANDOFF, "cpu")]
    return grid(results, "", columns, rows)


def resharding(results):
    rows = [
        Row(f"{name}, `{transport}`", name, "whole", "GB/s", f", {transport}")
        for name in ("KV", "KV small")
        for transport in TRANSPORTS
    ]
    columns = [
        Column("Same TP", "tensorferry, same TP"),
        Column("Layer by layer", "tensorferry, same TP", job="layer by layer"),
        Column("TP 4 to 1", "tensorferry, TP 4 to 1"),
        Column("TP 1 to 4", "tensorferry, TP 1 to 4"),
    ]
    return grid(results, "GB/s", columns, rows)


def sglang(results):
    columns = [Column(f"`{each}`", f"tensorferry, {each}") for each in ("process", "tcp")]
    rows = [
        Row(name[0].upper() + name[1:], f"SGLang, {name}", HANDOFF, "GB/s")
        for name in SGLANG_TABLES
    ]
    return grid(results, "GB/s", [*columns, Column("Mooncake TCP", "Mooncake")], rows)


def busy(results):
    names = "idle", "a core less", "receiver polls", "sender polls", "both poll"
    names += "receiver's thread", "sender's thread"
    columns = [Column(name.capitalize(), f"tensorferry, {name}") for name in names]
    rows = [
        Row("2 x 4 KiB", "busy, 2 x 4 KiB", "whole"),
        Row("64 MiB", "busy, 64 MiB", "whole"),
        Row("64 MiB, layer by layer", "busy, 64 MiB", "layer by layer"),
    ]
    return grid(results, "", columns, rows)


def flows(results):
    columns = [
        Column("One connection", "tensorferry, one flow"),
        Column("Four, the default", "tensorferry, striped"),
    ]
    rows = [
        Row("In the clear", "capped flows", HANDOFF, "GB/s"),
        Row("With TLS", "capped flows", HANDOFF, "GB/s", ", TLS"),
    ]
    return grid(results, "GB/s", columns, rows)


def hybrid(results):
    columns = [Column("`shm`", "tensorferry, shm"), Column("Bare copy", "bare copy")]
    rows = [Row(name, name, HANDOFF, "GB/s") for name in ("Gemma 3", "Qwen3-Next")]
    return grid(results, "GB/s", columns, rows)


def rdma(results):
    rows = [
        Row("From block tables to work requests", "RDMA", "plan"),
        Row("Reads, once neighbouring source blocks merge", "RDMA", "reads", "count"),
    ]
    return grid(results, "KV, 8,192 pieces", [Column("Ours", "tensorferry")], rows)


def prefix(results):
    columns = [
        Column("`save`", "tensorferry", job="save"),
        Column("`load`", "tensorferry", job="load"),
        Column("Bare copy", "bare copy"),
    ]
    rows = [
        Row("KV, GB/s", "prefix", HANDOFF, "GB/s"),
        Row("First use", "prefix", HANDOFF, "first"),
    ]
    return grid(results, "", columns, rows)


def vllm(results):
    columns = [Column("Stored prefix", "tensorferry"), Column("Recomputed", "vLLM")]
    return grid(results, "", columns, [Row("First token", "1,900 tokens", "first token")])


def store(results):
    columns = [Column(f"Ours ({each})", f"tensorferry, {each}") for each in ("numpy", "torch")]
    columns += [Column(name, name) for name in ("Ray", "Redis", "Mooncake")]
    jobs = {"write": "write", "read": "read", "read and sum": "read and sum", INTO: "into `out`"}
    rows = [
        Row(f"{name}, {label}", name, job)
        for name in ("64 MiB", "640 MiB", "256 x 64 KiB", "2,560 x 64 KiB", "1 KiB")
        for job, label in jobs.items()
    ]
    rows += [Row(f"1 KiB, {job}, p99", "1 KiB", job, "p99") for job in ("write", "read")]
    rows += costs("write", "64 MiB", "640 MiB")
    return grid(results, "", [*columns, Column("Bare", "bare")], rows)


def keys(results):
    columns = [Column(f"{n} keys", f"tensorferry, {n}") for n in ("100,000", "1,000,000")]
    rows = [*with_p99("`get`", "keys", "get"), *with_p99("`set`", "keys", "set")]
    rows.append(Row("Overhead of a key", "keys", "overhead of each", "memory"))
    return grid(results, "", columns, rows)


def cluster(results):
    columns = [
        Column("Ours", "tensorferry", job="read"),
        Column("Ours (`out=`)", "tensorferry"),
        Column("Ours (`cache=True`)", "tensorferry, cache", job="read"),
        Column("Mooncake", "Mooncake"),
        Column("One socket", "bare socket"),
        Column("Two sockets", "bare sockets"),
    ]
    names = "64 MiB", "640 MiB", "256 x 64 KiB", "2,560 x 64 KiB", "1 KiB"
    rows = [Row(name, f"remote {name}", INTO) for name in names]
    rows.append(Row("1 KiB, p99", "remote 1 KiB", INTO, "p99"))
    return grid(results, "", columns, rows + costs(INTO, "remote 64 MiB", "remote 640 MiB"))


def copies(results):
    rows = [
        Row("`set` of 64 MiB with two copies", "64 MiB, copies", "write with two copies"),
        Row("One transfer of it, in a `get`", "64 MiB, copies", "read from another node"),
        Row("From a keeper's kill until a read has returned", "after a kill", "read"),
        Row("From that kill until 1 GiB has its copies again", "after a kill", "whole"),
    ]
    return grid(results, "", [Column("Ours", "tensorferry")], rows)


def directory(results):
    jobs = "set", "set with copies", "first get", "later get", "delete"
    titles = "`set`", "With two copies", "First `get` elsewhere", "Later `get`", "`delete`"
    columns = [Column(t, "tensorferry", job=job) for t, job in zip(titles, jobs, strict=True)]
    rows = [Row(name, name, "") for name in ("1 key a call", "256 keys a call")]
    rows.append(Row("Memory added", "directory's memory", "", "memory"))
    return grid(results, "For each key", columns, rows)


def heartbeat(results):
    rows = [
        Row("A heartbeat", "heartbeat", "usual"),
        Row("The first after a node has come or gone", "heartbeat", "changed"),
    ]
    return grid(results, "Among 1,000 members", [Column("Ours", "tensorferry")], rows)


def queue(results):
    columns = [Column(f"Ours ({each})", f"tensorferry, {each}") for each in ("numpy", "torch")]
    columns += [Column("TransferQueue", "TransferQueue"), Column("Bare copy", "bare copy")]
    rows = [
        Row("Samples/s", "1,024 samples", "put and take", "a second"),
        Row("Samples/s, compared", "1,024 samples", COMPARING, "a second"),
        Row("Samples/s, compared, 10x", "10,240 samples", COMPARING, "a second"),
    ]
    return grid(results, "", columns, rows + costs(COMPARING, "1,024 samples", "10,240 samples"))


def backend(results):
    columns = [Column("Our backend", "tensorferry"), Column("Its default", "TransferQueue")]
    jobs = "put", "get", "get and sum"
    rows = [Row(job.capitalize(), "TransferQueue's calls", job) for job in jobs]
    return grid(results, "TransferQueue's own calls, 64 MiB", columns, rows)


def backlog(results):
    columns = [Column(f"{n} rows waiting", f"tensorferry, {n}") for n in ("10,000", "1,000,000")]
    rows = [
        Row("Take and acknowledge 64", "backlog", "take"),
        Row("As whole groups", "backlog", "take groups"),
        Row("The node's memory for a row", "backlog", "overhead of each", "memory"),
    ]
    return grid(results, "", columns, rows)


def weights(results):
    columns = [
        Column("Ours", "tensorferry"),
        Column("Ray", "Ray"),
        Column("DCP", "torch.distributed.checkpoint"),
        Column("gloo", "gloo"),
        Column("Bare copy", "bare copy"),
    ]
    rows = [
        Row("The trainer's stall", MODEL, "publish"),
        Row("The engine's pause", MODEL, "load"),
        Row("End to end", MODEL, END_TO_END),
        Row("The trainer's extra memory", f"{MODEL}, extra memory", "publish", "memory"),
        Row("The engine's extra memory", f"{MODEL}, extra memory", "load", "memory"),
    ]
    return grid(results, "", columns, rows)


def fleet(results):
    columns = [Column("1 engine host", "tensorferry, 1"), Column("8", "tensorferry, 8")]
    rows = [
        Row("Until all have the version", "engine hosts", "fetch"),
        Row("Sent by the trainer's host", "engine hosts", "sent by the trainer", "memory"),
    ]
    return grid(results, "", columns, rows)


def planning(results):
    columns = [Column(f"A {job} version", "tensorferry", job=job) for job in ("first", "later")]
    return grid(results, "", columns, [Row(name.capitalize(), name, "") for name in EXPERTS])


def files(results):
    columns = [Column("Ours", "tensorferry"), Column("safetensors", "safetensors")]
    rows = [
        Row(f"{name}, {job}, {framework}", name, job, suffix=f", {framework}")
        for name in ("500 MB", "5 GB")
        for job in ("open", "open and read", "cold load", "save", "save and sync")
        for framework in ("torch", "numpy")
    ]
    for values in "128 x 1 MiB", "2 x 64 MiB":
        rows.append(Row(f"Disk tier, {values}, cold", f"disk tier, {values}", "cold read"))
    rows += [row._replace(suffix=", numpy") for row in costs("open", "500 MB", "5 GB")]
    rows.append(Row("Allocated by opening", "500 MB", "allocated by opening", "memory"))
    return grid(results, "", [*columns, Column("Bare", "bare")], rows)


TABLES = kv, hybrid, resharding, sglang, busy, flows, tls, rdma, prefix, vllm
TABLES += store, keys, cluster, copies, directory, heartbeat
TABLES += queue, backend, backlog, weights, fleet, planning, files
