"""``jaxpriv train``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from jaxpriv import config as settings
from jaxpriv.cli._startup import (
    Coordinator,
    HostId,
    Hosts,
    MaxLeakOption,
    among_hosts,
    parse_max_leak,
    start_jax,
)
from jaxpriv.cli._terminal import print_summary, progress_bars
from jaxpriv.errors import JaxprivError


def train(
    data: Annotated[
        str | None,
        Option(help="A folder of images, a CelebA or MNIST download, or a TFDS name."),
    ] = None,
    features: Annotated[
        Path | None, Option(help="A file of features to protect, in place of images.")
    ] = None,
    labels: Annotated[Path | None, Option(help="The table of labels.")] = None,
    target: Annotated[list[str] | None, Option(help="A column to keep. Repeat for more.")] = None,
    private: Annotated[list[str] | None, Option(help="A column to hide. Repeat for more.")] = None,
    group: Annotated[str | None, Option(help="The column that tells people apart.")] = None,
    one_row_per_person: Annotated[
        bool, Option("--one-row-per-person", help="State that no person has two rows.")
    ] = False,
    defence: Annotated[
        settings.Defence | None,
        Option(
            help="certified releases a finite code, and erase a rich vector. The others are the "
            "paper's, and leak. Default: certified, or erase if there is no target."
        ),
    ] = None,
    preset: Annotated[
        settings.Preset, Option(help="quick suits a CPU; paper is ResNet-18 at 128 px.")
    ] = "quick",
    max_leak: MaxLeakOption = None,
    epochs: Annotated[
        int | None, Option(min=0, help="Of the encoder; with --features, of the defence.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Rows in a step, over all devices, in both stages. It scales the learning rates. "
            "Default: the preset's, grown to keep several accelerators busy.",
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Of the encoder; with --features, of the defence.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Decides splits, weights and batches.")] = 0,
    out: Annotated[
        str | None,
        Option(help="The run folder, local or gs://. Run again to resume. Default: one in runs/."),
    ] = None,
    encoder: Annotated[settings.Architecture | None, Option(help="The architecture.")] = None,
    init: Annotated[
        str | None,
        Option(
            help="Start the encoder from a run, a safetensors file or a Hugging Face name, such as "
            "facebook/dinov2-small. A transformer stays frozen unless --epochs is given."
        ),
    ] = None,
    size: Annotated[int | None, Option(help="The side that images are resized to.")] = None,
    loss: Annotated[settings.ContrastiveLoss | None, Option(help="The encoder's loss.")] = None,
    temperature: Annotated[float | None, Option(help="Of the encoder's loss.")] = None,
    flip: Annotated[
        bool | None, Option(help="Train on mirrored images too. Default: on CelebA only.")
    ] = None,
    dependence: Annotated[
        settings.Dependence | None, Option(help="The reconstruction defence's measure.")
    ] = None,
    reconstruction_weight: Annotated[float | None, Option(help="That defence's gamma.")] = None,
    attribute_weight: Annotated[float | None, Option(help="The attribute defence's gamma.")] = None,
    template_size: Annotated[
        int | None, Option(help="Values in a template. With erase: 64.")
    ] = None,
    backend: Annotated[settings.Backend, Option(help="The losses' kernels.")] = "auto",
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out images that cannot be read.")
    ] = False,
    rivals: Annotated[
        bool, Option(help="Plot the paper's defences beside a certified code. It takes longer.")
    ] = True,
    report_images: Annotated[bool, Option(help="Show a few images in the report.")] = False,
    profile: Annotated[bool, Option("--profile", help="Write a trace to RUN/profile.")] = False,
    checkpoint_every: Annotated[float, Option(min=0, help="Seconds between checkpoints.")] = 60,
    coordinator: Coordinator = None,
    hosts: Hosts = None,
    host_id: HostId = None,
) -> None:
    """Train an encoder and a defence, then attack the templates. With no options, on digits."""
    if features is not None:
        for name, value in {"data": data, "size": size}.items():
            if value is not None:
                raise JaxprivError(f"--{name} is for images, and cannot go with --features.")
        if labels is None:
            raise JaxprivError(
                "--features needs --labels, a table with a row for each of its rows."
            )
    options = settings.Options(
        epochs=epochs,
        seed=seed,
        backend=backend,
        encoder=encoder,
        init=init,
        loss=loss,
        temperature=temperature,
        flip=flip,
        max_leak=parse_max_leak(max_leak),
        dependence=dependence,
        reconstruction_weight=reconstruction_weight,
        attribute_weight=attribute_weight,
        template_size=template_size,
        rivals=rivals,
    )
    is_digits = features is None and data in (None, "digits")
    defence = defence or settings.default_defence(bool(target) or is_digits)
    # A wrong setting is refused before the wait for the images.
    config = settings.with_options(
        settings.preset(preset, defence), options, on_images=not features
    )
    roles: dict = {
        "targets": target or (),
        "private": private or (),
        "group": group,
        "one_row_per_person": one_row_per_person,
        "seed": seed,
    }
    with among_hosts(coordinator, hosts, host_id):
        start_jax()
        from jaxpriv import pipeline
        from jaxpriv._distributed.hosts import is_leader
        from jaxpriv._io import locate

        folder = None if out is None else locate(out)
        if features is None:
            from jaxpriv.pipeline._encoder import image_size, starting_from

            chosen = config if init is None else starting_from(config, init)
            size = image_size(chosen.encoder, size, config.encoder.image_size)
        with progress_bars(shown=is_leader()) as progress:
            if features is not None and labels is not None:
                examples = pipeline.load_features(features, labels, **roles)
            else:
                examples = pipeline.load_images(
                    data,
                    labels=labels,
                    size=size,
                    skip_bad=skip_bad,
                    progress=progress,
                    on_every_host=True,
                    **roles,
                )
            trained = pipeline.train(
                examples,
                out=folder,
                preset=preset,
                defence=defence,
                batch_size=batch_size or "auto",
                learning_rate=learning_rate,
                checkpoint_every=checkpoint_every,
                report_images=report_images,
                profile=profile,
                progress=progress,
                **options,
            )
    if trained is None:  # The leading host reports.
        return
    print_summary(trained.audit.to_dict())
    typer.echo(f"Run: {trained.folder}\nReport: {trained.folder / 'report.html'}")
    trained.audit.decision.require()
