"""The model card that a bundle carries as its README."""

from hcedge.bundle.index import Bundle, describe_ocr
from hcedge.reports.tables import markdown, variant_rows

_LIMITS = """\
- Parity shows that a variant gives the answers of the model it was exported from. It does not show that those answers
  are right: measure that on your own labelled memes with `hcedge eval`.
- The model knows its training data's definition of hate, languages and period, and shares that data's biases. Use its
  scores to route memes to people, and give those affected a way to appeal.
- INT8 was calibrated on one sample of memes. If your traffic differs, check it with `hcedge parity`."""


def model_card(bundle: Bundle) -> str:
    size, context = bundle.preprocessing.image_size, bundle.preprocessing.context_length
    long_captions = "cut off" if bundle.preprocessing.long_captions == "truncate" else "scored in overlapping windows"
    facts = [
        f"Hate-CLIPper (Kumar and Nandakumar, 2022) with {bundle.model.fusion} fusion on {bundle.model.backbone}.",
        *bundle.model.notes,
        f"Images are squashed to {size} x {size}. Captions past {context} tokens are {long_captions}.",
        *(
            ["Plain margins are trimmed, and a picture inside a screenshot is scored too."]
            * bundle.preprocessing.find_views
        ),
        describe_ocr(bundle),
        f"Outputs: {', '.join(f'`{output.name}`' for output in bundle.outputs)}.",
        f"A meme is flagged at a score of {bundle.outputs[0].threshold:g} or more.",
        f"Exported by hcedge {bundle.hcedge_version}. Model fingerprint: `{bundle.model.fingerprint[:16]}`.",
    ]
    details = [f"`{variant.name}` was checked on {variant.parity.hardware}." for variant in bundle.variants]
    details += [
        f"`{variant.name}` keeps these layers in float: {', '.join(variant.float_layers)}."
        for variant in bundle.variants
        if variant.float_layers
    ]
    details += [f"`{variant.name}` merges patch tokens." for variant in bundle.variants if variant.kept_tokens]
    sections = [
        "# Model card",
        '```python\nfrom hcedge import Classifier\n\nClassifier("this/folder").predict("meme.png", "its caption")\n```',
        "## Model",
        "\n".join(f"- {fact}" for fact in facts),
        "## Variants",
        "Each passed the parity gate against the PyTorch reference. `bundle.json` has all figures and tolerances.",
        markdown(variant_rows(bundle.variants)),
        "\n".join(f"- {detail}" for detail in details),
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(sections) + "\n"
