"""The published SigLIP tokenizers, against open_clip's tokenizer on transformers."""

from pathlib import Path

import open_clip
import pytest
from huggingface_hub import hf_hub_download

from hcedge import Manifest
from hcedge.bundle.settings import Preprocessing
from hcedge.inputs.tokens import caption_windows
from hcedge_export.model.architecture import named_architecture
from hcedge_export.model.tokenizer import siglip_tokenization, siglip_tokenizer

pytestmark = pytest.mark.real_weights


@pytest.mark.parametrize("name", ["ViT-B-16-SigLIP", "ViT-B-16-SigLIP2"])
def test_token_ids_equal_open_clips_in_three_languages(name, data):
    text = named_architecture(name).siglip.text_cfg
    tokenizer = siglip_tokenizer(text.hf_tokenizer_name, text.vocab_size)
    settings = Preprocessing(224, text.context_length, tokenization=siglip_tokenization(tokenizer))
    # open_clip's tokenizer loads from a folder, where transformers does not ask for the missing config.json.
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        folder = str(Path(hf_hub_download(text.hf_tokenizer_name, file)).parent)
    reference = open_clip.tokenizer.HFTokenizer(folder, text.context_length, clean="canonicalize")
    captions = [meme.caption for path in (data / "multi3hate").glob("*.jsonl") for meme in Manifest(path)]
    assert len(captions) == 900
    captions += ["", "<eos> </s> <pad> <extra_id_0>", "tea_and cake " * 40]
    assert [caption_windows(caption, tokenizer, settings)[0] for caption in captions] == reference(captions).tolist()
