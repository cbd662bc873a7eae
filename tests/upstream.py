"""A checkpoint in upstream's layout, with its scores worked out by transformers' CLIP and plain PyTorch."""

import torch
from open_clip.tokenizer import SimpleTokenizer
from PIL import Image
from torch import nn
from transformers import CLIPImageProcessor, CLIPTextConfig, CLIPTextModel, CLIPVisionConfig, CLIPVisionModel

from hcedge_export.model.backbone import load_backbone
from tests.tiny import randomise_vectors

TINY = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 2}


def transformers_names(weights):
    """open_clip's weights under upstream's names, written out apart from the importer's own table."""
    renames = [
        ("visual.transformer.resblocks", "image_encoder.encoder.layers"),
        ("transformer.resblocks", "text_encoder.encoder.layers"),
        ("visual.class_embedding", "image_encoder.embeddings.class_embedding"),
        ("visual.conv1", "image_encoder.embeddings.patch_embedding"),
        ("visual.positional_embedding", "image_encoder.embeddings.position_embedding.weight"),
        ("positional_embedding", "text_encoder.embeddings.position_embedding.weight"),
        ("token_embedding", "text_encoder.embeddings.token_embedding"),
        ("visual.ln_pre", "image_encoder.pre_layrnorm"),
        ("visual.ln_post", "image_encoder.post_layernorm"),
        ("ln_final", "text_encoder.final_layer_norm"),
        *((".ln_", ".layer_norm"), (".attn.", ".self_attn."), ("c_fc", "fc1"), ("c_proj", "fc2")),
    ]
    for name, weight in weights.items():
        for old, new in renames:
            name = name.replace(old, new)
        if "in_proj_" in name:
            yield from zip((name.replace("in_proj_", f"{x}_proj.") for x in "qkv"), weight.chunk(3), strict=True)
        else:
            yield name, weight


class Upstream(nn.Module):
    def __init__(
        self, fusion="align", *, dim=12, maps=1, layers=1, pretrained_map=False, outputs=1, vision=None, text=None
    ):
        super().__init__()
        torch.manual_seed(0)
        self.fusion = fusion
        vision = CLIPVisionConfig(**(TINY | {"image_size": 28, "patch_size": 14} | (vision or {})))
        text = CLIPTextConfig(**(TINY | {"hidden_size": 64, "num_attention_heads": 1} | (text or {})))
        self.image_encoder = randomise_vectors(CLIPVisionModel(vision))
        self.text_encoder = randomise_vectors(CLIPTextModel(text))

        def projection(width):
            if pretrained_map:
                return nn.Sequential(nn.Linear(width, 20, bias=False), nn.ReLU(), nn.Linear(20, dim))
            deeper = [part for _ in range(maps - 1) for part in (nn.ReLU(), nn.Linear(dim, dim), nn.Dropout())]
            return nn.Sequential(nn.Linear(width, dim), nn.Dropout(), *deeper)

        self.image_map, self.text_map = projection(vision.hidden_size), projection(text.hidden_size)
        widths = [{"align": dim, "concat": 2 * dim, "cmaf": 2 * dim, "align_concat": 3 * dim}.get(fusion, dim**2)] + [
            dim
        ] * layers
        hidden = [part for width in widths[:-1] for part in (nn.Linear(width, dim), nn.ReLU(), nn.Dropout())]
        self.pre_output = nn.Sequential(nn.Dropout(), *hidden)
        self.output = nn.Linear(widths[-1], 22 if outputs == 22 else 1)
        self.fine_grained = [f"output_pc{i}" for i in range(1, 7)] + [f"output_attack{i}" for i in range(1, 9)]
        for name in self.fine_grained if outputs == 15 else ():
            setattr(self, name, nn.Linear(widths[-1], 1))
        if fusion == "cmaf":
            self.gen_query, self.gen_key = nn.Linear(dim, dim // 4), nn.Linear(dim, dim // 4)
            for layer in (self.gen_query, self.gen_key):
                nn.init.normal_(layer.weight)
        for layer in (*self.pre_output[1::3], self.output):
            nn.init.normal_(layer.weight)  # large enough for the scores to spread
        self.eval()

    @classmethod
    def around(cls, backbone, **head):
        """With OpenAI's weights in its encoders."""
        backbone = load_backbone(backbone)
        vision, text = backbone.spec.architecture.vision_cfg, backbone.spec.architecture.text_cfg

        def shape(tower):
            sizes = (tower.width, 4 * tower.width, tower.layers, tower.width // 64)
            return dict(zip(TINY, sizes, strict=True))

        patches = {"image_size": vision.image_size, "patch_size": vision.patch_size}
        upstream = cls(vision=shape(vision) | patches, text=shape(text), **head)
        upstream.load_state_dict(upstream.state_dict() | dict(transformers_names(backbone.clip.state_dict())))
        return upstream

    def save(self, path, **extra_weights):
        torch.save(
            {"epoch": 3, "pytorch-lightning_version": "1.6.0", "state_dict": self.state_dict() | extra_weights}, path
        )
        return path

    @torch.no_grad()
    def scores(self, memes, output="output", column=0, image_size=224):
        size = self.image_encoder.config.image_size
        pictures = [Image.open(meme.image).convert("RGB").resize((image_size,) * 2) for meme in memes]
        processor = CLIPImageProcessor(size={"shortest_edge": size}, crop_size=size)
        ids = SimpleTokenizer()([meme.caption for meme in memes])
        image = self.image_map(self.image_encoder(**processor(images=pictures, return_tensors="pt")).pooler_output)
        text = self.text_map(self.text_encoder(input_ids=ids).pooler_output)
        image, text = image / image.norm(dim=1, keepdim=True), text / text.norm(dim=1, keepdim=True)
        matrix = image[:, :, None] * text[:, None, :]
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        if self.fusion == "cmaf":
            queries, keys = ([layer(x).relu() for x in (image, text)] for layer in (self.gen_query, self.gen_key))
            exponents = [torch.einsum("bd,bd->b", queries[i], keys[1 - i]).exp()[:, None] for i in (0, 1)]
            image, text = image * exponents[0] / sum(exponents), text * exponents[1] / sum(exponents)
        fused = {
            "align": diagonal,
            "cross": matrix,
            "cross_nd": matrix * (1 - torch.eye(matrix.shape[1])),
            "align_concat": torch.hstack([diagonal, image, text]),
        }.get(self.fusion, torch.hstack([image, text]))
        return getattr(self, output)(self.pre_output(fused.flatten(1))).sigmoid()[:, column].tolist()
