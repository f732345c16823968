"""Twelve models with the dtypes, losses and calls of their users' programs, and random weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stridewise.cli.bench.step import Inputs, Outcome, Workload, random_input

_training = functools.partial(Workload, trains=True, as_used=True)
_inference = functools.partial(Workload, trains=False, as_used=True)


def _labelled(shape: tuple[int, ...], labels: tuple[int, ...], end: int, start: int = 0) -> Inputs:
    return lambda: [torch.randn(shape), torch.randint(start, end, labels)]


def _classify(model: nn.Module, x: Tensor, labels: Tensor) -> Outcome:
    logits = model(x)
    return Outcome(logits, F.cross_entropy(logits, labels))


def _sdxl_unet(small: bool) -> Workload:
    """One denoising step of a 1024x1024 image, with and without the prompt."""
    side, text_width = (8, 16) if small else (128, 2048)

    def build() -> Any:
        from diffusers import UNet2DConditionModel

        return UNet2DConditionModel(
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            block_out_channels=(32, 32, 32) if small else (320, 640, 1280),
            transformer_layers_per_block=1 if small else (1, 2, 10),
            attention_head_dim=2 if small else (5, 10, 20),
            cross_attention_dim=text_width,
            use_linear_projection=True,
        )

    def inputs() -> list[Tensor]:
        return [torch.randn(2, 4, side, side), torch.tensor(500), torch.randn(2, 77, text_width)]

    def denoise(unet: nn.Module, latents: Tensor, timestep: Tensor, text: Tensor) -> Outcome:
        return Outcome(unet(latents, timestep, text).sample)

    return _inference(build, inputs, package="diffusers", dtype=torch.float16, forward=denoise)


def _wan_vae(small: bool) -> Workload:
    def build() -> Any:
        from diffusers import AutoencoderKLWan

        return AutoencoderKLWan(**{"base_dim": 4, "num_res_blocks": 1} if small else {})

    def decode(vae: Any, latents: Tensor) -> Outcome:
        return Outcome(vae.decode(latents).sample)

    inputs = random_input(1, 16, 2, 2, 3) if small else random_input(1, 16, 3, 60, 104)
    return _inference(build, inputs, package="diffusers", forward=decode, compiled_part="decoder")


def _deeplabv3(small: bool) -> Workload:
    batch, side = (4, 32) if small else (8, 520)

    def build() -> Any:
        from torchvision.models import segmentation

        if small:
            return segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
        return segmentation.deeplabv3_resnet50(weights_backbone=None)

    def segment(model: nn.Module, images: Tensor, labels: Tensor) -> Outcome:
        logits = model(images)["out"]
        return Outcome(logits, F.cross_entropy(logits, labels))

    inputs = _labelled((batch, 3, side, side), (batch, side, side), 21)
    return _training(build, inputs, package="torchvision", dtype=torch.float16, forward=segment)


def _classifier(package: str, name: str, dtype: torch.dtype, batch: int, small: bool) -> Workload:
    batch, side = (2, 64) if small else (batch, 224)

    def build() -> Any:
        if package == "timm":
            import timm

            return timm.create_model(name)
        import torchvision

        return torchvision.models.get_model(name)

    inputs = _labelled((batch, 3, side, side), (batch,), 100)
    return _training(build, inputs, package=package, dtype=dtype, forward=_classify)


def _segresnet(small: bool) -> Workload:
    volume, filters = ((16, 16, 8), 8) if small else ((160, 160, 128), 32)

    def build() -> Any:
        from monai.networks.nets import SegResNet

        return SegResNet(in_channels=4, out_channels=3, init_filters=filters)

    inputs = _labelled((1, 4, *volume), (1, *volume), 3)
    return _training(build, inputs, package="monai", dtype=torch.float16, forward=_classify)


def _small_transformer(small: bool) -> dict[str, int]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return sizes | {"num_hidden_layers": 1} if small else {}


def _wav2vec2_ctc(small: bool) -> Workload:
    """Ten seconds of speech for each transcript. No layer is dropped, and no frame masked."""
    batch, samples, letters = (2, 3200, 3) if small else (8, 160_000, 120)

    def build() -> Any:
        from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

        sizes = _small_transformer(small) | ({"conv_dim": (8,) * 7} if small else {})
        return Wav2Vec2ForCTC(Wav2Vec2Config(mask_time_prob=0.0, layerdrop=0.0, **sizes))

    def transcribe(model: nn.Module, audio: Tensor, labels: Tensor) -> Outcome:
        result = model(audio, labels=labels)
        return Outcome(result.logits, result.loss)

    inputs = _labelled((batch, samples), (batch, letters), 32, start=1)
    return _training(build, inputs, package="transformers", forward=transcribe)


class _SpeechLstm(nn.Module):
    """From 80 mel bins to the log-probabilities of 32 letters, at half the frame rate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        conv = nn.Conv1d(80, width, 5, stride=2, padding=2)
        self.subsample = nn.Sequential(conv, nn.BatchNorm1d(width), nn.ReLU())
        self.recur = nn.LSTM(width, width, num_layers=3, bidirectional=True)
        self.spell = nn.Linear(2 * width, 32)

    def forward(self, spectrogram: Tensor) -> Tensor:
        states, _ = self.recur(self.subsample(spectrogram).permute(2, 0, 1))
        return F.log_softmax(self.spell(states), -1)


def _lstm_ctc(small: bool) -> Workload:
    width, batch, frames, letters = (8, 2, 16, 2) if small else (512, 32, 800, 100)

    def transcribe(model: nn.Module, spectrogram: Tensor, labels: Tensor) -> Outcome:
        scores = model(spectrogram)
        lengths: Any = ([len(scores)] * batch, [letters] * batch)
        return Outcome(scores, F.ctc_loss(scores, labels, *lengths))

    inputs = _labelled((batch, 80, frames), (batch, letters), 32, start=1)
    return _training(lambda: _SpeechLstm(width), inputs, dtype=torch.float16, forward=transcribe)


def _bert_base(small: bool) -> Workload:
    """Fine-tuning on padded sentences, each with one of two labels."""
    batch, shortest, longest = (2, 3, 8) if small else (32, 40, 128)

    def build() -> Any:
        from transformers import BertConfig, BertForSequenceClassification

        return BertForSequenceClassification(BertConfig(**_small_transformer(small)))

    def inputs() -> list[Tensor]:
        mask = torch.arange(longest) < torch.randint(shortest, longest + 1, (batch, 1))
        return [torch.randint(30_000, (batch, longest)), mask, torch.randint(2, (batch,))]

    def classify(bert: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Outcome:
        result = bert(tokens, attention_mask=mask, labels=labels)
        return Outcome(result.logits, result.loss)

    def with_states(bert: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Outcome:
        """Over so few logits, chance would decide which side has the larger error."""
        result = bert(tokens, attention_mask=mask, labels=labels, output_hidden_states=True)
        return Outcome(result.hidden_states[-1], result.loss)

    return _training(
        build, inputs, package="transformers", forward=classify, compared_forward=with_states
    )


def _llama_decode(small: bool) -> Workload:
    """Greedy generation, with the layers of Llama 3.2 1B."""
    prompt, new = (4, 3) if small else (64, 12)

    def build() -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
        sizes |= {"num_hidden_layers": 16, "num_key_value_heads": 1 if small else 8}
        return LlamaForCausalLM(LlamaConfig(**sizes | _small_transformer(small)))

    def logits(llama: Any, tokens: Tensor, **options: Any) -> Any:
        options |= {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        return llama.generate(tokens, do_sample=False, **options).logits

    def generate(llama: nn.Module, tokens: Tensor) -> Outcome:
        return Outcome(logits(llama, tokens)[-1])

    def dictate(llama: nn.Module, tokens: Tensor) -> Outcome:
        """The tokens are forced, since rounding can change a choice, and so all later logits."""
        forced = logits(llama, tokens, prefix_allowed_tokens_fn=lambda _, so_far: [len(so_far)])
        return Outcome(torch.cat(forced))

    def inputs() -> list[Tensor]:
        return [torch.randint(30_000, (1, prompt))]

    return _inference(
        build, inputs, package="transformers", forward=generate, compared_forward=dictate
    )


def workloads(small: bool = False) -> dict[str, Workload]:
    """The `small` ones suit a CPU."""
    return {
        "sdxl_unet": _sdxl_unet(small),
        "wan_vae": _wan_vae(small),
        "deeplabv3": _deeplabv3(small),
        "mobilenet_v3": _classifier("torchvision", "mobilenet_v3_large", torch.float16, 128, small),
        "resnet50_fp32": _classifier("torchvision", "resnet50", torch.float32, 64, small),
        "swin_t": _classifier("torchvision", "swin_t", torch.bfloat16, 128, small),
        "efficientnetv2_s": _classifier("timm", "tf_efficientnetv2_s", torch.bfloat16, 64, small),
        "segresnet": _segresnet(small),
        "wav2vec2_ctc": _wav2vec2_ctc(small),
        "lstm_ctc": _lstm_ctc(small),
        "bert_base": _bert_base(small),
        "llama_decode": _llama_decode(small),
    }
