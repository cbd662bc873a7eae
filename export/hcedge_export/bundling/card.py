"""The model card that a bundle carries as its README, in the form that the Hugging Face hub shows."""

import numpy as np
from huggingface_hub import EvalResult, ModelCardData

from hcedge.bundle.index import Bundle, describe_ocr
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.traffic import ASSUMED_PREVALENCE, measure_traffic
from hcedge.reports.tables import markdown, percent, percent_range, variant_rows

_LIMITS = """\
- Parity shows that a variant gives the answers of the model it was exported from. It does not show that those answers
  are right: measure that on your own labelled memes with `hcedge eval`.
- The model knows its training data's definition of hate, languages and period, and shares that data's biases. Use its
  scores to route memes to people, and give those affected a way to appeal.
- INT8 was calibrated on one sample of memes. If your traffic differs, check it with `hcedge parity`.
- The backbone's own licence and terms of use apply to this bundle too."""


def model_card(bundle: Bundle, scored: LabelledScores | None) -> str:
    """`scored` holds the reference's scores for the gate's memes, if those have labels."""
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
        f"`{variant.name}` was also checked on {variant.openvino_parity.hardware}."
        for variant in bundle.variants
        if variant.openvino_parity
    ]
    details += [
        f"`{variant.name}` keeps these layers in float: {', '.join(variant.float_layers)}."
        for variant in bundle.variants
        if variant.float_layers
    ]
    details += [f"`{variant.name}` merges patch tokens." for variant in bundle.variants if variant.kept_tokens]
    sections = [
        f"---\n{_front_matter(bundle, scored).to_yaml()}\n---",
        "# Model card",
        '```python\nfrom hcedge import Classifier\n\nClassifier("this/folder").predict("meme.png", "its caption")\n```',
        "To check a port to another language, use `checks/`, as docs/porting.md in hcedge describes.",
        "## Model",
        "\n".join(f"- {fact}" for fact in facts),
        "## Accuracy",
        _accuracy(bundle, scored) if scored else "It was not measured, because the gate's memes had no labels.",
        "## Variants",
        "Each passed the parity gate against the PyTorch reference. `bundle.json` has all figures and tolerances. "
        "The flag rate is that on the gate's memes, and follows their share of hateful ones.",
        markdown(variant_rows(bundle.variants)),
        "\n".join(f"- {detail}" for detail in details),
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(bundle: Bundle, scored: LabelledScores | None) -> ModelCardData:
    """The hub shows these figures without our warnings, so those from training memes are left out."""
    results = []
    if scored and bundle.variants[0].checked_on == "memes":
        figures = scored.summary()
        results = [
            EvalResult("image-classification", "private", _describe(scored), kind, round(value, 4), metric_name=name)
            for kind, name in (("roc_auc", "AUROC"), ("accuracy", "Accuracy"))
            if (value := figures[name.lower()]) is not None
        ]
    return ModelCardData(
        library_name="hcedge",
        pipeline_tag="image-classification",
        tags=["onnx", "content-moderation", "hate-clipper", "memes"],
        model_name=f"Hate-CLIPper on {bundle.model.backbone}",
        eval_results=results or None,
    )


def _describe(scored: LabelledScores) -> str:
    return f"{len(scored.truth)} labelled memes, of which {percent(scored.truth.any(axis=1).mean())} are hateful"


def _accuracy(bundle: Bundle, scored: LabelledScores) -> str:
    hateful, flagged = (np.asarray(labels.any(axis=1)) for labels in (scored.truth, scored.flagged))
    figures = scored.summary()
    prevalence = bundle.outputs[0].prevalence or ASSUMED_PREVALENCE
    rows = [
        ("figure", "value", "share of hateful memes at which it holds"),
        ("AUROC", percent(figures["auroc"]), "any"),
        ("accuracy", percent(figures["accuracy"]), f"{percent(hateful.mean())}, as in this set"),
    ]
    if live := measure_traffic(hateful, flagged, np.zeros_like(hateful), prevalence):
        rows.append(("recall", f"{percent(live.recall)} ({percent_range(live.intervals['recall'])})", "any"))
        share = f"{100 * prevalence:g}%, as in live traffic"
        if live.precision is not None:
            rows.append(
                ("precision", f"{percent(live.precision)} ({percent_range(live.intervals['precision'])})", share)
            )
        rows.append(("false flags per 1,000 uploads", f"{live.false_flags_per_1000:.0f}", share))
    warning = (
        "**The model was trained on these memes, so it will do worse on others.**"
        if bundle.variants[0].checked_on == "training memes"
        else "If they also chose the threshold or the model, it will do somewhat worse on others."
    )
    return f"The reference was measured on {_describe(scored)}. {warning} Ranges are 95% intervals.\n\n{markdown(rows)}"
