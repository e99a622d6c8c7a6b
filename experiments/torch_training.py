"""The PyTorch peer of the training benchmarks: the same models and steps, as usually written."""

import math
from collections.abc import Callable, Iterator

import torch
import torch_losses
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from jaxpriv._models.resnet import FOR_CPUS
from jaxpriv.config import Config, DefenceConfig


def perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def encoder(architecture: str, side: int) -> nn.Module:
    """The encoder with its projection head."""
    if architecture not in FOR_CPUS:
        model = torchvision.models.get_model(architecture)
        model.fc = perceptron(model.fc.in_features, model.fc.in_features, 128)
        return model

    def block(inputs: int, outputs: int) -> nn.Module:
        shortcut = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        )
        return torchvision.models.resnet.BasicBlock(inputs, outputs, 2, shortcut)

    patch, width = math.ceil(side / 16), 32 if architecture == "tiny" else 48
    return nn.Sequential(
        nn.PixelUnshuffle(patch),
        nn.Conv2d(3 * patch**2, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        block(width, 2 * width),
        block(2 * width, 4 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        perceptron(4 * width, 4 * width, 128),
    )


def encoder_step(config: Config, device: str) -> Callable[[Tensor], Tensor]:
    """A private UniCon step with SGD on ready views. On a GPU it is compiled, under AMP."""
    settings, on_gpu = config.encoder, device == "cuda"
    model = encoder(settings.architecture, settings.image_size or 64)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, fused=True)
    rows = torch.arange(settings.schedule.batch_size, device=device).repeat(2)

    def objective(views: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            return torch_losses.private_unicon(model(views), rows % 2, rows // 2 % 2)

    loss_of = torch.compile(objective) if on_gpu else objective

    def step(views: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(views.contiguous(memory_format=torch.channels_last))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


class TwoViews(torch.utils.data.Dataset):
    """Decoded images in memory, so that the loader pays for nothing but the augmentation."""

    def __init__(self, config: Config) -> None:
        side, settings = config.encoder.image_size or 64, config.encoder.augmentation
        noise = torch.randint(256, (2048, 3, side, side), dtype=torch.uint8)
        self.images = [v2.functional.to_pil_image(image) for image in noise]
        self.view = v2.Compose(
            [
                v2.RandomResizedCrop(side, (settings.min_area, 1)),
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(*[settings.colour] * 3),
                v2.RandomGrayscale(settings.grey),
                v2.PILToTensor(),
            ]
        )

    def __len__(self) -> int:
        return 2**20

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index % len(self.images)]
        return self.view(image), self.view(image)


def loaded_views(config: Config, workers: int) -> Iterator[Tensor]:
    """Batches of views on the GPU. They travel as bytes, and become floats there."""
    loader = torch.utils.data.DataLoader(
        TwoViews(config),
        config.encoder.schedule.batch_size,
        num_workers=workers,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    for views in loader:
        yield torch.cat([view.cuda(non_blocking=True) for view in views]) / 64.0 - 2


def _unbiased_dcor(x: Tensor, y: Tensor) -> Tensor:
    def u_centred(rows: Tensor) -> Tensor:
        distances, n = torch.cdist(rows, rows), len(rows)
        sums = distances.sum(1) / (n - 2)
        return (distances - sums[:, None] - sums + sums.sum() / (n - 1)).fill_diagonal_(0)

    a, b = u_centred(x), u_centred(y)
    return (a * b).sum() / ((a * a).sum() * (b * b).sum()).sqrt()


def defence_step(settings: DefenceConfig, rows: int, side: int) -> Callable[[], Tensor]:
    """An eager step of a defence on 512 frozen features, from data that is already in memory."""
    features, (targets, private) = torch.randn(rows, 512), torch.randint(2, (2, rows))
    images = torch.randint(256, (rows, 3 * side**2), dtype=torch.uint8)
    size = 512 if settings.kind == "none" else settings.template_size
    obfuscator: nn.Module = nn.Identity()
    if settings.kind != "none":
        norm = nn.RMSNorm(size, elementwise_affine=False)
        obfuscator = nn.Sequential(perceptron(512, 128, 128, size), norm)
    classifier = perceptron(size, *[128] * (2 if settings.traits.hides_attribute else 1), 2)
    adversary = perceptron(size + 2, 128, 128, 2)
    turns = [[obfuscator, classifier]]
    if settings.traits.hides_attribute:
        turns = [[obfuscator], [adversary, classifier]]
    weights = [list(nn.ModuleList(models).parameters()) for models in turns]
    optimizers = [torch.optim.AdamW(some, 0.002, fused=True) for some in weights]

    def descend(turn: int, loss: Tensor) -> None:
        optimizers[turn].zero_grad()
        loss.backward(inputs=weights[turn])
        optimizers[turn].step()

    def step() -> Tensor:
        batch = torch.randint(rows, (settings.schedule.batch_size,))
        x = features[batch] + settings.feature_noise * torch.randn(len(batch), 512)
        y = targets[batch]

        def adversary_loss(templates: Tensor) -> Tensor:
            logits = adversary(torch.cat([templates, functional.one_hot(y, 2)], 1))
            return functional.cross_entropy(logits, private[batch])

        templates = obfuscator(x)
        loss = functional.cross_entropy(classifier(templates), y)
        if settings.traits.hides_input:
            for members in (y == 0, y == 1):
                dependence = _unbiased_dcor(images[batch[members]].float(), templates[members])
                loss = loss + settings.reconstruction_weight * members.float().mean() * dependence
        if settings.traits.hides_attribute:
            loss = loss + functional.relu(math.log(2) - adversary_loss(templates))
        descend(0, loss)
        if settings.traits.hides_attribute:
            with torch.no_grad():
                templates = obfuscator(x)
            target_loss = functional.cross_entropy(classifier(templates), y)
            descend(1, adversary_loss(templates) + target_loss)
        return loss.detach()

    return step
