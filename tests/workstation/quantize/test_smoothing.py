import torch

from hcedge_export.quantize.rounding import round_layer
from hcedge_export.quantize.smoothing import HIDDEN_SPAN, Smoothing, smooth_block
from hcedge_export.towers.description import Linear, describe_towers


def squared_error(smoothing, layer, calibration, later, **options):
    (rounded,) = round_layer(smoothing.absorb(layer), smoothing(calibration), [63], **options)
    return float((rounded(smoothing(later)) - layer(later)).square().mean())


def test_scales_for_least_error_beat_even_ones_where_many_neurons_hardly_fire():
    torch.manual_seed(0)
    spread, offset = torch.cat([torch.full((48,), 0.1), torch.linspace(0.5, 2, 48)]), -1.5 * torch.rand(96) - 0.5
    calibration, later = (torch.nn.functional.gelu(spread * torch.randn(4000, 96) + offset) for _ in range(2))
    layer = Linear(torch.randn(96, 32), torch.zeros(32))
    fitted, even = Smoothing.fit_hidden(calibration, layer), Smoothing.fit(calibration, layer, centre=False)
    assert HIDDEN_SPAN[0] - 1e-6 <= fitted(calibration).min() < fitted(calibration).max() < HIDDEN_SPAN[1]
    errors = (
        squared_error(fitted, layer, calibration, later, span=HIDDEN_SPAN),
        squared_error(even, layer, calibration, later),
    )
    assert errors[0] < errors[1]


def test_important_tokens_are_rounded_more_exactly():
    torch.manual_seed(0)
    few = torch.randn(40, 4) @ torch.randn(4, 64) / 2
    inputs, layer = torch.cat([few, torch.randn(2000, 64)]), Linear(torch.randn(64, 32), torch.zeros(32))

    def error(importance):
        (rounded,) = round_layer(layer, inputs, [7], importance=importance)
        return float((rounded(few) - layer(few)).square().mean())

    assert error(torch.cat([torch.full((40,), 100.0), torch.ones(2000)])) < error(None) / 2


def test_a_quiet_class_token_gets_a_gain_and_a_loud_one_does_not(model):
    torch.manual_seed(0)
    block, rows = describe_towers(model.backbone)[0].blocks[1], torch.arange(0, 400, 10)
    inputs = {name: torch.randn(400, 64) for name in ("qkv", "attention_output", "mlp_input")}
    gains = []
    for loudness in (0.1, 5):
        hidden = torch.rand(400, 256)
        hidden[rows] *= loudness
        gains.append(smooth_block(block, inputs | {"mlp_output": hidden}, rows)[0].class_token_gain)
    assert gains == [3, 1]
