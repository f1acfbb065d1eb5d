"""Varied real inputs that need no data set: prose from Python's own documentation, and crops of photographs."""

import re
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
MOST_TOKENS = 128


def paragraphs(count, seed=0):
    """Returns so many different paragraphs of prose."""
    found = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(part for part in found if len(part) > 200 and len(re.findall(r"[a-z]", part)) > 0.72 * len(part))
    return list(map(str, np.random.default_rng(seed).choice(prose, count, replace=False)))


def token_ids(repository, count):
    """Returns so many different paragraphs, of 40 to 128 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    return [np.array([tokenizer.encode(text).ids]) for text in paragraphs(count)]


def images(count, unseen=False):
    """Returns crops of five photographs; or, `unseen`, of four others, on which to judge what the first ones chose."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    photographs = [china, data.astronaut(), data.coffee(), data.hubble_deep_field(), data.immunohistochemistry()]
    if unseen:
        photographs = [flower, data.chelsea(), data.rocket(), data.stereo_motorcycle()[0]]
    rng, made = np.random.default_rng(0), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = rng.integers(160, min(photograph.shape[:2]))
        top, left = (rng.integers(0, size - side) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224))
        pixels = (np.asarray(crop, np.float32) / 255 - MEAN) / DEVIATION
        made.append(np.ascontiguousarray(pixels.transpose(2, 0, 1)[None]))
    return made
