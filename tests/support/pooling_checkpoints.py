"""Tiny random checkpoints that embed or score, and what transformers computes on them."""

import json
import re
import string
from pathlib import Path

import torch
import transformers
from checkpoints import EOS, TEXT, VOCAB_SIZE, byte_level_tokenizer, tiny_config
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

ENCODER_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 512,
}
MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "last": "pooling_mode_lasttoken",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len": "pooling_mode_mean_sqrt_len_tokens",
    "weighted_mean": "pooling_mode_weightedmean_tokens",
}


def wordpiece_tokenizer():
    """BERT's kind. It knows the words of `TEXT`, and spells out any other."""
    characters = string.ascii_lowercase + string.digits
    words = sorted({word for text in TEXT for word in re.findall("[a-z]{2,}", text)})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *string.punctuation, *words]
    vocab = {piece: index for index, piece in enumerate([*pieces, *(f"##{each}" for each in characters)])}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")},
    )


def encoder_config(model_type="bert", **settings):
    return transformers.AutoConfig.for_model(model_type, **ENCODER_SHAPE | settings)


def save_random(folder, config, auto_class=transformers.AutoModel):
    """In float32, with weights far from the usual ones and zeros. Returns the model."""
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1 if re.search(r"(norm|ln_.)\.weight", name, re.I) else 0, std=0.15)
    model.save_pretrained(folder)
    return model


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value))


def save_sentence_modules(folder, method="mean", normalizes=True, dense=(), **transformer_settings):
    """sentence-transformers' files, in the old format that most checkpoints have. `dense` has each one's config."""
    folder, kinds = Path(folder), ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": paths[index], "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    size = json.loads((folder / "config.json").read_text())["hidden_size"]
    switches = {key: each == method for each, key in MODE_SWITCHES.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": size} | switches)
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": False} | transformer_settings)
    torch.manual_seed(1)
    for path, settings in zip(paths[2:], dense, strict=False):
        write_json(folder / path / "config.json", settings)
        linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        save_file(linear.state_dict(prefix="linear."), folder / path / "model.safetensors")


def save_bert_embedder(folder, method="mean", normalizes=True, max_seq_length=128, **settings):
    save_random(folder, encoder_config(**settings))
    wordpiece_tokenizer().save_pretrained(folder)
    save_sentence_modules(folder, method, normalizes, max_seq_length=max_seq_length)
    return str(folder)


def save_bert_cross_encoder(folder, **settings):
    """Its scores go through a sigmoid."""
    config = encoder_config(**{"num_labels": 1} | settings)
    save_random(folder, config, transformers.AutoModelForSequenceClassification)
    wordpiece_tokenizer().save_pretrained(folder)
    return str(folder)


def save_qwen3_embedder(folder, method="last", **settings):
    """Like Qwen3-Embedding, it is named as a model that generates, has no head, and ends each text with an EOS."""
    model = save_random(folder, tiny_config("qwen3", **settings))
    model.config.architectures = ["Qwen3ForCausalLM"]
    model.config.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    ending = processors.TemplateProcessing(single="$A </s>", pair="$A $B </s>", special_tokens=[("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = ending
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)
    save_sentence_modules(folder, method)
    return str(folder)


def edit_tensors(folder, edit):
    """`edit` takes the checkpoint's tensors by name, and returns the new ones."""
    file = Path(folder, "model.safetensors")
    save_file(edit({name: each.clone() for name, each in load_file(file).items()}), file)


def pool(hidden, method):
    """One input's hidden states, pooled in the plainest way."""
    counts = torch.arange(1.0, len(hidden) + 1)
    return {
        "cls": hidden[0],
        "last": hidden[-1],
        "mean": hidden.mean(0),
        "max": hidden.amax(0),
        "mean_sqrt_len": hidden.sum(0) / len(hidden) ** 0.5,
        "weighted_mean": counts @ hidden / counts.sum(),
    }[method]


@torch.no_grad()
def expected_embeddings(folder, texts, method="mean", normalizes=True):
    """By transformers, one text at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    states = (model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts)
    vectors = torch.stack([pool(each, method) for each in states])
    return torch.nn.functional.normalize(vectors) if normalizes else vectors


@torch.no_grad()
def expected_logits(folder, pairs):
    """A cross-encoder's scores by transformers, before any sigmoid."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    return torch.cat([model(**tokenizer([one], [other], return_tensors="pt")).logits[0] for one, other in pairs])
