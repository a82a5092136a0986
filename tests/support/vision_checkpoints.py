"""Tiny random checkpoints that take images, drawn images, and what transformers computes on them.

A chat is in transformers' form, in which an image part is `{"type": "image", "image": a PIL image}`. `chat` makes one,
and `openai_messages` converts it. Nothing here needs torchvision.
"""

import base64
import copy
import importlib
import io
import json
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from checkpoints import FAMILIES, QWEN_EXPERTS, SHAPE, byte_level_tokenizer, random_model
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
VIT = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


class VisionFamily(NamedTuple):
    text: dict  # the text config, beside `SHAPE`
    vision: dict  # the vision config
    outer: dict  # the rest of config.json. A value that is a special token stands for its id.
    tokens: dict  # the special tokens that the tokenizer knows by a name
    mark: str  # what the template writes for an image
    image_processor: dict
    processor: dict
    unnamed_tokens: tuple = ()


def _smolvlm(name):
    """A tile is 9 tokens, and an image has 3 or 5 tiles."""
    return VisionFamily(
        text={"model_type": "llama"},
        vision=VIT | {"image_size": 24},
        outer={"scale_factor": 2, "image_token_id": "<image>", "pad_token_id": None},
        tokens={},
        mark="<image>",
        image_processor=HALVES
        | {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        processor={"processor_class": f"{name}Processor", "image_seq_len": 9},
        unnamed_tokens=(
            *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ),
    )


def _gemma3():
    """An image is 16 tokens."""
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    return VisionFamily(
        text=FAMILIES["gemma3_text"],
        vision=VIT | {"image_size": 32, "vision_use_head": False},
        outer={"mm_tokens_per_image": 16} | {f"{name}_index": token for name, token in tokens.items()},
        tokens=tokens,
        mark="<start_of_image>",
        image_processor=HALVES | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        processor={"processor_class": "Gemma3Processor", "image_seq_length": 16},
    )


def _gemma4(name, text, vision):
    """An image is up to 70 tokens, the least that the processor allows."""
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokens |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "video_token": "<|video|>"}
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    return VisionFamily(
        text=text | {"use_bidirectional_attention": "vision"},
        vision=vision | patches,
        outer={f"{key}_id": token for key, token in tokens.items()} | {"eoa_token_index": "<audio|>"},
        tokens=tokens | {"eoa_token": "<audio|>"},
        mark="<|image|>",
        image_processor=patches | {"image_processor_type": f"{name}ImageProcessor", "max_soft_tokens": 70},
        processor={"processor_class": f"{name}Processor", "image_seq_length": 70},
    )


def _qwen(text, sections, **vision):
    """An image is 4 to 36 tokens."""
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    rope = text.get("rope_parameters", {"rope_type": "default", "rope_theta": 100.0})
    shape = {"hidden_size": 48, "intermediate_size": 56, "depth": 3, "num_heads": 2, "patch_size": 4}
    return VisionFamily(
        text=text | {"rope_parameters": rope | {"mrope_section": sections, "mrope_interleaved": True}},
        vision=shape | {"num_position_embeddings": 25, "out_hidden_size": SHAPE["hidden_size"]} | vision,
        outer={f"{name}_id": token for name, token in tokens.items()},
        tokens={},
        mark="<|vision_start|><|image_pad|><|vision_end|>",
        image_processor=HALVES
        | {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48},
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
        },
        processor={"processor_class": "Qwen3VLProcessor"},
        unnamed_tokens=tuple(tokens.values()),
    )


def _mistral3():
    """An image is up to 6 rows of up to 6 tokens."""
    return VisionFamily(
        text=FAMILIES["ministral3"] | {"model_type": "ministral3"},
        vision=VIT | {"model_type": "pixtral", "image_size": 48, "head_dim": 24, "hidden_act": "silu"},
        outer={"image_token_index": "[IMG]", "spatial_merge_size": 2},
        tokens={},
        mark="[IMG]",
        image_processor={
            "image_processor_type": "PixtralImageProcessorFast",
            "size": {"longest_edge": 48},
            "patch_size": 4,
        },
        processor={"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        unnamed_tokens=("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    )


GEMMA4_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 160}
DEEP = {"num_hidden_layers": 3}  # one more than get deepstack features
# By model_type. The Gemmas' windows are 9 tokens, less than an image's. `sliding_window=100` makes them longer.
VISION_FAMILIES = {
    "idefics3": _smolvlm("Idefics3"),
    "smolvlm": _smolvlm("SmolVLM"),
    "gemma3": _gemma3(),
    "gemma4": _gemma4(
        "Gemma4", FAMILIES["gemma4_text"], GEMMA4_VIT | {"use_clipped_linears": True, "standardize": True}
    ),
    "gemma4_unified": _gemma4(
        "Gemma4Unified",
        FAMILIES["gemma4_unified_text"],
        {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 80},
    ),
    "qwen3_5": _qwen(FAMILIES["qwen3_5_text"], [3, 2, 1]),
    "qwen3_5_moe": _qwen(FAMILIES["qwen3_5_moe_text"], [3, 2, 1]),
    "qwen3_vl": _qwen(DEEP, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(DEEP | QWEN_EXPERTS, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "mistral3": _mistral3(),
}
# Whose makers keep the image processor's settings inside processor_config.json.
NESTED_PROCESSORS = ("gemma4", "gemma4_unified", "mistral3")


def save_vision_model(folder, model_type, *, vision=None, outer=None, dtype=torch.bfloat16, **text):
    """`vision`, `outer` and the other keywords change the three parts of the config. Returns the folder's name."""
    family, folder = VISION_FAMILIES[model_type], Path(folder)
    tokenizer = _tokenizer(family)
    ids = tokenizer.get_added_vocab()
    settings = {name: ids.get(value, value) for name, value in family.outer.items()} | (outer or {})
    settings |= {"text_config": SHAPE | family.text | text, "vision_config": family.vision | (vision or {})}
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    _random_vision_model(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if model_type in NESTED_PROCESSORS:
        files = {"processor_config.json": family.processor | {"image_processor": family.image_processor}}
    else:
        own_class = {"processor_class": family.processor["processor_class"]}
        files = {
            "processor_config.json": family.processor,
            "preprocessor_config.json": family.image_processor | own_class,
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def _tokenizer(family):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE.replace("MARK", family.mark),
        extra_special_tokens=dict(family.tokens),
    )
    tokenizer.add_tokens(list(family.unnamed_tokens), special_tokens=True)
    return tokenizer


@torch.no_grad()
def _random_vision_model(config):
    model = random_model(config, AutoModelForImageTextToText)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if "language_model" in name or "text_model" in name:
            continue
        if name.endswith(("put_min", "put_max")):  # tight enough to clip, and different for each matrix
            tensor.uniform_(1.0, 2.0).mul_(-1 if name.endswith("min") else 1)
        elif re.search(r"(norm\d?|_ln\d|ln_pre)\.weight|std_scale", name):
            tensor.normal_(1, 0.15)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.15)
    # No answer has a placeholder, which transformers would take for an image when it reads the answer again.
    for name in ("image_token_id", "video_token_id", "audio_token_id"):
        if (token_id := getattr(config, name, None)) is not None:
            model.get_output_embeddings().weight[token_id] = 0
    return model


def drawn_image(seed, size=(64, 48)):
    """Coloured shapes on a coloured ground. `size` is the width and the height."""
    draws = random.Random(seed)

    def colour():
        return tuple(draws.randrange(256) for _ in range(3))

    image = Image.new("RGB", size, colour())
    pen = ImageDraw.Draw(image)
    for _ in range(6):
        (left, right), (top, bottom) = (sorted(draws.randrange(side) for _ in range(2)) for side in size)
        draws.choice([pen.ellipse, pen.rectangle])((left, top, right, bottom), fill=colour())
    return image


def png_bytes(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png_bytes(image)).decode()


def chat(*parts):
    """One message of a user, from strings and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def openai_messages(messages):
    def convert(part):
        return {"type": "image_url", "image_url": {"url": data_url(part["image"])}} if part["type"] == "image" else part

    return [m if isinstance(m["content"], str) else m | {"content": list(map(convert, m["content"]))} for m in messages]


def transformers_processor(model, **image_settings):
    """transformers' processor on Pillow, without its parts for video and sound."""

    def read(name):
        file = transformers.utils.cached_file(str(model), name, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(file).read_text()) if file else {}

    settings = read("processor_config.json")
    images = (settings.pop("image_processor", None) or read("preprocessor_config.json")) | image_settings
    images.pop("processor_class", None)
    kind = images.pop("image_processor_type").removesuffix("Fast")
    if kind == "Gemma4UnifiedImageProcessor":
        # It exists only for torchvision. It cuts an image as Gemma 4's would, with each pool of patches as one patch.
        kind = "Gemma4ImageProcessor"
        images |= {"patch_size": images["patch_size"] * images["pooling_kernel_size"], "pooling_kernel_size": 1}
    whole = _processor_class(settings.pop("processor_class"))
    unused = {name: None for name in whole.get_attributes() if name not in ("image_processor", "tokenizer")}
    with (
        mock.patch.object(whole, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),  # only for videos
    ):
        image_processor = getattr(transformers, f"{kind}Pil")(**images)
        tokenizer = AutoTokenizer.from_pretrained(model, **read("chat_template.json"))
        return whole(image_processor=image_processor, tokenizer=tokenizer, **unused, **settings)


def _processor_class(name):
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module takes one function from that for torchvision, and the one for Pillow has the same.
    package = "transformers.models.pixtral"
    for_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", for_pillow)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def transformers_inputs(processor, messages):
    """The keywords of the model's `forward`: `input_ids`, `pixel_values` and whatever else the family needs."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parts = [part for message in messages if not isinstance(message["content"], str) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    return dict(
        processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    )


def load_vision_model(model):
    """In float32, and with eager attention, because the default skips softcaps."""
    settings = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32, **settings)


def transformers_greedy(model, inputs, max_tokens):
    """The greedy tokens, which go on past an end of sequence, and the logprobs at each as [tokens, vocabulary]."""
    result = model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(result.logits).log_softmax(-1)


@torch.no_grad()
def transformers_logprobs(model, inputs, token_ids):
    """The logprobs at each token of a given answer, as [tokens, vocabulary]."""
    answer = torch.tensor([token_ids[:-1]], dtype=torch.int64)
    tails = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(answer))
    longer = {name: torch.cat([each, tails[name]], 1) if name in tails else each for name, each in inputs.items()}
    return model(**longer, logits_to_keep=len(token_ids)).logits[0].log_softmax(-1)
