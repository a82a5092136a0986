"""sentence-transformers on torch, and the same model on ONNX Runtime, as functions from texts to vectors.

sentence-transformers' own ONNX back end needs optimum, which doesn't import beside our transformers. So the session
is driven here, in the same way: the longest texts first, and each batch padded to its longest.
"""

import os
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download

from headway.host import usable_cores

ONNX_OWNER = "Xenova"  # whose repositories have the same weights as ONNX, in float32


def load_peers(model: str) -> dict[str, Callable[..., np.ndarray]]:
    """Each takes the texts and a `batch_size`. The model must pool by the mean."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when the library loads
    import onnxruntime
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(usable_cores())
    on_torch = SentenceTransformer(model, device="cpu")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = usable_cores()
    file = hf_hub_download(f"{ONNX_OWNER}/{model.rpartition('/')[2]}", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"])
    cut = {"truncation": True, "max_length": on_torch.max_seq_length}

    def on_onnx(texts: list[str], batch_size: int) -> np.ndarray:
        order, means = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            some = [texts[index] for index in order[start : start + batch_size]]
            batch = on_torch.tokenizer(some, padding=True, return_tensors="np", **cut)
            hidden, *_ = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})
            mask = batch["attention_mask"].astype(np.float32)
            means.append((mask[:, None] @ hidden)[:, 0] / mask.sum(axis=1, keepdims=True))
        vectors = np.concatenate(means)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return {"sentence-transformers on torch": on_torch.encode, "ONNX Runtime": on_onnx}
