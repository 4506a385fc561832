"""The two kernels by which a Mamba 2 prefill leaves a state for the prefix cache on its way.

vLLM has them only in Triton. With these, its scheduler and layers do on a CPU as on a GPU.
"""

import itertools

import torch
from vllm.model_executor.layers.mamba import checkpoint
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu.mamba_ssm import _mamba_chunk_scan_combined_fwd_cpu


def install():
    ssd_combined._mamba_chunk_scan_combined_fwd = _scan
    checkpoint.MambaPrefillCheckpointExporter.export = _export


def _scan(x, dt, a, b, c, chunk_size, out, **options):
    """vLLM's scan for CPUs gives each sequence's last state, even when asked for each chunk's."""
    scan = _mamba_chunk_scan_combined_fwd_cpu
    if not options["return_intermediate_states"]:
        return scan(x, dt, a, b, c, chunk_size, out, **options)
    initial, sequences, states = options["initial_states"], options["seq_idx"].tolist(), []
    for chunk, (start, end) in enumerate(itertools.pairwise(options["cu_chunk_seqlens"].tolist())):
        if chunk and sequences[chunk] == sequences[chunk - 1]:
            before = states[-1]
        else:
            before = None if initial is None else initial[sequences[chunk], None]
        alone = options | {"initial_states": before, "cu_seqlens": torch.tensor([0, end - start])}
        part = slice(start, end)
        states.append(scan(x[part], dt[part], a, b[part], c[part], chunk_size, out[part], **alone))
    return torch.cat(states)


def _export(
    exporter,
    checkpoints,
    *,
    raw_qkv,
    conv_state,
    cu_seqlens,
    recurrent_checkpoint,
    recurrent_state,
    recurrent_rows,
):
    width = exporter.state_len or conv_state.shape[-1]
    offsets, blocks = checkpoints.checkpoint_offsets.tolist(), checkpoints.state_indices.tolist()
    for row, (offset, block) in enumerate(zip(offsets, blocks, strict=True)):
        if offset > 0 and block != checkpoint.NULL_BLOCK_ID:
            end = int(cu_seqlens[row]) + offset
            conv_state[block, :, :width] = raw_qkv[end - width : end].T
            recurrent_state[block] = recurrent_checkpoint[recurrent_rows[row]]
